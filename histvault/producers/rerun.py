"""Running archived runs again: a plan, and then its execution."""

import uuid
from collections import Counter
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from typing import Literal, Self

from histvault.enrich import resuming
from histvault.enrich.events import Events
from histvault.enrich.origins import rerun_label, rerun_origin
from histvault.enrich.resuming import CannotResume
from histvault.enrich.spans import spans_of
from histvault.enrich.steps import steps_of
from histvault.errors import BadInput, Damaged, HistvaultError, NotFound, Outage
from histvault.filters import fields
from histvault.filters.tree import Compare, all_of
from histvault.model.close_event import CloseEvent
from histvault.model.record import Record
from histvault.model.runs import Json, RunKey, Status
from histvault.model.times import EPOCH, now
from histvault.producers.starting import Starter
from histvault.retrieval.archive import Archive
from histvault.retrieval.history import Unparsable
from histvault.retrieval.searching import Search
from histvault.runtime.audit import AuditLog
from histvault.runtime.limits import RateLimiter
from histvault.temporal.client import Temporal
from histvault.temporal.connection import Connection, load_connection
from histvault.temporal.rpc import Refused, RunGone

MAX_RUNS = 100_000
USUAL_RATE = 5.0
_REQUEST_IDS = uuid.UUID("6f0c1d0e-52a7-4c53-9a8e-6d1b0b3f7c21")
_WITH_EFFECTS = ("activity", "local activity", "child", "nexusOperation", "sent signal")


class PlannedRun(Json):
    """What will become of one archived run, and later what did."""

    namespace: str
    workflow_id: str
    run_id: str
    workflow_type: str | None
    outcome: Literal["planned", "started", "passed over", "refused"]
    reason: str | None = None
    # Where it is resumed: the events before this one are kept.
    from_event: int | None = None
    # By name, the steps that would happen again: those that had succeeded, and those that the
    # run's end cut short, which may have had their effect.
    repeats: dict[str, int] = {}
    may_repeat: dict[str, int] = {}
    notes: list[str] = []
    new_run_id: str | None = None

    @property
    def key(self) -> RunKey:
        return RunKey(self.namespace, self.workflow_id, self.run_id)


class _PassOver(HistvaultError):
    """A run that should not run again."""


class Rerun:
    """One rerun of archived runs. docs/rerun.md shows its use."""

    def __init__(self, archive: Archive, temporal: Temporal, starter: Starter) -> None:
        self._archive, self._temporal, self._starter = archive, temporal, starter
        self._again = False
        self.runs: list[PlannedRun] = []

    @classmethod
    @asynccontextmanager
    async def open(
        cls, archive: Archive, connection: Connection | None = None
    ) -> AsyncIterator[Self]:
        """By default it connects as the `temporal` CLI would."""
        connection = connection or load_connection()
        async with (
            Temporal(connection, archive.repo.settings) as temporal,
            Starter(connection) as starter,
        ):
            yield cls(archive, temporal, starter)

    async def plan(
        self,
        runs: Search | str | Collection[RunKey],
        *,
        from_failure: bool = False,
        from_event: int | None = None,
        again: bool = False,
        succeeded: bool = False,
    ) -> list[PlannedRun]:
        """Changes nothing.

        `again` also takes ids that have run since without success, and `succeeded` also takes runs
        that had completed.
        """
        if from_failure and from_event:
            raise BadInput("Resume from the failure or from an event, not both.")
        self._again, self.runs, records = again, [], list[Record]()
        async for page in self._archive.chosen(runs, MAX_RUNS + 1):
            records += page
        if len(records) > MAX_RUNS:
            raise BadInput(f"More than {MAX_RUNS:,} runs match. Take a shorter period at a time.")
        if not records:
            raise NotFound("No archived run matches, so nothing was started.")
        if from_event and len(records) > 1:
            raise BadInput("An event id belongs to one run. Name that run.")
        taken = set[tuple[str, str]]()
        records.sort(key=lambda record: record.close_time or EPOCH, reverse=True)
        for record in records:
            self.runs.append(run := PlannedRun(*record.key, record.workflow_type, "planned"))
            async with _noting_refusal(run):
                if record.key[:2] in taken:
                    raise _PassOver("A later run of its workflow id is in this plan.")
                taken.add(record.key[:2])
                if record.status is Status.COMPLETED and not succeeded:
                    raise _PassOver("It succeeded. Add --succeeded to run it all the same.")
                await self._plan_one(run, record, from_failure, from_event)
        planned = {run.key[:2] for run in self.runs if run.outcome == "planned"}
        for run, record in zip(self.runs, records, strict=True):
            ids = {record.parent_workflow_id, record.root_workflow_id} - {record.workflow_id}
            ancestors = {(record.parent_namespace, each) for each in ids}
            if run.outcome == "planned" and ancestors & planned:
                run.outcome = "passed over"
                run.reason = "Its parent is in this plan, and starts its children itself."
        return self.runs

    async def execute(self, per_second: float = USUAL_RATE) -> AsyncIterator[PlannedRun]:
        """Starts the planned runs, oldest first, and gives each with its outcome."""
        if not 0 < per_second <= 1000:
            raise BadInput("The rate is above 0 and at most 1,000 starts a second.")
        limiter, audit = RateLimiter(per_second), AuditLog(self._archive.repo.settings)
        for run in reversed(self.runs):
            if run.outcome == "planned":
                await limiter.acquire()
                async with _noting_refusal(run):
                    run.new_run_id, run.outcome = await self._start(run, audit), "started"
                yield run

    async def _plan_one(
        self, run: PlannedRun, record: Record, from_failure: bool, from_event: int | None
    ) -> None:
        latest, _ = await self._require_due(record)
        events = await self._events(record)
        if not self._again and await self._is_a_rerun(record, events):
            raise _PassOver("It is itself a rerun. Add --again to try once more.")
        if from_failure or from_event:
            if record.archival.incomplete or record.archival.converted:
                raise CannotResume("its history is not whole and exactly as Temporal wrote it")
            if from_event:
                resuming.require_task_end(events, from_event)
            run.from_event = from_event or resuming.failure_point(events)
            resuming.require_resumable(events, run.from_event)
            if not await self._can_reset(record, latest):
                resuming.resumed_events(events, run.from_event, "", "", "", now())
        point = run.from_event or 0
        # One that began before the point and had not ended by then is given to a worker again.
        ends = {span.first_event_id: span.last_event_id or point for span in spans_of(events)}
        steps = [
            step
            for step in steps_of(events)
            if step.kind in _WITH_EFFECTS and ends.get(step.event_id, step.event_id) >= point
        ]
        run.repeats, run.may_repeat = (
            dict(Counter(step.name or "(encoded)" for step in steps if step.status in statuses))
            for statuses in (("completed",), ("unfinished", "timed out"))
        )
        run.notes = await self._notes(record, events, is_anew=not run.from_event)

    async def _notes(self, record: Record, events: Events, *, is_anew: bool) -> list[str]:
        started = events.all[0].workflow_execution_started_event_attributes
        archived_id = self._archive.repo.summary.namespace(record.namespace).id
        is_elsewhere = archived_id not in (
            "",
            (await self._temporal.namespace(record.namespace)).id,
        )
        was_told = any(step.kind in ("signal", "update") for step in steps_of(events))
        notes = {
            "It was archived from another cluster or namespace than the one it would run in.": (
                is_elsewhere
            ),
            "It had succeeded.": record.status is Status.COMPLETED,
            "Its signals and updates are not sent again.": is_anew and was_told,
            "It was a child, and would run without a parent.": record.parent_workflow_id,
            "It would run once, without its cron schedule.": started.cron_schedule,
            "It would not be pinned to a worker version.": is_anew
            and started.HasField("versioning_override"),
            "It was imported from a file whose payloads had been decoded.": (
                record.archival.converted
            ),
        }
        return [note for note, applies in notes.items() if applies]

    async def _events(self, record: Record) -> Events:
        events = await self._archive.parsed(record)
        if not events.has_start:
            raise Unparsable("it has no start event")
        return events

    async def _is_a_rerun(self, record: Record, events: Events) -> bool:
        """A retry or a continuation of a rerun does not have its mark."""
        if not rerun_origin(events) and record.first_run_id not in (None, record.run_id):
            with suppress(NotFound):
                first = await self._archive.describe(*record.key[:2], record.first_run_id)
                events = await self._events(first)
        return bool(rerun_origin(events))

    async def _in_temporal(self, key: RunKey) -> CloseEvent | None:
        try:
            return await self._temporal.describe(key)
        except RunGone:
            return None

    async def _require_due(self, record: Record) -> tuple[CloseEvent | None, str]:
        """Returns Temporal's latest run of the id, and a text that changes with each later run."""
        if self._archive.repo.summary.namespace(record.namespace).successor_id:
            raise NotFound("Another namespace has taken the name of its namespace.")
        latest = await self._in_temporal(record.key._replace(run_id=""))
        if latest and not latest.status:
            raise _PassOver(f"Its workflow id is open, as run {latest.run_id}.")
        # Temporal may have deleted the later runs too. A record in any state knows of them.
        since = Compare(fields.CLOSE_TIME, ">", record.close_time or EPOCH)
        where = all_of(fields.IS_NOT_ERASED, fields.select([record.namespace], record.workflow_id))
        later = {
            each.run_id: each.status
            async for page in self._archive.repo.catalog.scan(all_of(where, since))
            for each in page
        }
        if latest and latest.run_id != record.run_id:
            later[latest.run_id] = latest.status
        for run_id in (run_id for run_id, status in later.items() if status is Status.COMPLETED):
            raise _PassOver(f"Its workflow id has succeeded since, as run {run_id}.")
        if (later or record.next_run_id) and not self._again:
            raise _PassOver(
                f"Its workflow id has run since, as run {next(iter(later), record.next_run_id)}. "
                "Add --again to run it all the same."
            )
        return latest, " ".join(sorted(later))

    async def _own_key(self, key: RunKey) -> RunKey:
        namespace = await self._temporal.namespace(key.namespace)
        return key._replace(namespace=namespace.temporal_name or key.namespace)

    async def _can_reset(self, record: Record, latest: CloseEvent | None) -> bool:
        """False if the run must be imported instead. Raises CannotResume if it cannot be."""
        if await self._in_temporal(record.key):
            return True
        if latest:
            # An imported run does not become the current one while another is there.
            raise CannotResume(
                f"Temporal has deleted it, and still has run {latest.run_id} of its workflow id. "
                "Resume that run"
            )
        await self._starter.require_import(await self._own_key(record.key))
        return False

    async def _start(self, run: PlannedRun, audit: AuditLog) -> str:
        """It looks again, because much can happen while a plan is being read."""
        record = await self._archive.describe(*run.key)
        events, key = await self._events(record), await self._own_key(run.key)
        latest, later_runs = await self._require_due(record)
        # The same for two who ask at once, and for a request that is repeated.
        request_id = str(uuid.uuid5(_REQUEST_IDS, f"{run.key.digest} {later_runs}"))
        label = rerun_label(run.run_id)
        audit.record_command(
            "rerun",
            namespaces=[run.namespace],
            workflowId=run.workflow_id,
            runId=run.run_id,
            fromEvent=run.from_event,
        )
        if not run.from_event:
            is_done = record.status in (Status.COMPLETED, Status.CONTINUED_AS_NEW)
            try:
                return await self._starter.start(
                    key, events.all[0], request_id, label, even_if_done=is_done
                )
            except Outage as error:
                if "ALREADY_EXISTS" in str(error):
                    raise _PassOver("Its workflow id was started by someone else.") from None
                raise
        if await self._can_reset(record, latest):
            return await self._starter.reset(key, run.from_event, request_id, label)
        resumed = resuming.resumed_events(
            events, run.from_event, run.run_id, request_id, label, now()
        )
        await self._starter.import_open_run(key._replace(run_id=request_id), resumed)
        current = await self._in_temporal(run.key._replace(run_id=""))
        if not current or request_id != current.run_id:
            raise CannotResume(f"it was imported as run {request_id}, but another run is current")
        return request_id


@asynccontextmanager
async def _noting_refusal(run: PlannedRun) -> AsyncIterator[None]:
    """What concerns one run must not stop the others. An outage does stop them."""
    try:
        yield
    except _PassOver as reason:
        run.outcome, run.reason = "passed over", str(reason)
    except CannotResume as reason:
        run.outcome, run.reason = "refused", f"It cannot be resumed: {reason}."
    except (Refused, RunGone, NotFound, Damaged, Unparsable) as reason:
        run.outcome, run.reason = "refused", str(reason)
