"""Explaining a run through its continuations, retries and children."""

from typing import Literal, Protocol

from temporalio.api.enums.v1 import ContinueAsNewInitiator, EventType
from temporalio.api.history.v1 import ActivityTaskFailedEventAttributes, HistoryEvent

from histvault.enrich.events import Events
from histvault.enrich.explanation import Cause, RunExplanation, RunLink, explain_run
from histvault.enrich.spans import spans_of
from histvault.enrich.wording import cause_in_words, in_words, setbacks_in_words
from histvault.errors import Forbidden, NotFound
from histvault.model.record import Record, State
from histvault.model.runs import Json, RunKey, Status
from histvault.retrieval.caveats import caveats_on, incompleteness
from histvault.retrieval.codec import Codec
from histvault.retrieval.history import StoredHistory
from histvault.storage.packs.pending import PendingWork
from histvault.storage.repository import Repository

_MAX_CHILD_DEPTH = 20
_MAX_LINKS = 1000
_ATTEMPTS_SHOWN = 20


class Attempt(RunLink, kw_only=True):
    """One attempt of a workflow that was retried."""

    attempt: int | None
    status: Status | None
    failure_reason: str | None = None


class Explanation(Json):
    """The account of why a run ended as it did, through the runs that it links to."""

    summary: str
    # The run asked about; then its last continuation, the child that failed it, and so on.
    runs: list[RunExplanation]
    root_cause: Cause | None = None
    # All attempts, where the workflow was retried.
    attempts: list[Attempt] = []
    notes: list[str] = []


class Runs(Protocol):
    """The part of an archive that an explanation reads."""

    repo: Repository

    async def describe(self, namespace: str, workflow_id: str, run_id: str) -> Record: ...
    async def stored_history(self, record: Record) -> StoredHistory: ...
    def linked_namespace(self, own: str, named: str) -> str: ...


class Explainer:
    """The maker of one explanation, which follows the links between runs."""

    def __init__(self, archive: Runs, codec: Codec | None) -> None:
        self._archive, self._codec = archive, codec
        self._pending = PendingWork(archive.repo)
        self._notes: list[str] = []

    async def explain(self, record: Record) -> Explanation:
        self._notes += await caveats_on(self._archive.repo, record)
        run, events = await self._explain_one(record)
        runs = [run]
        if _goes_on(record, events) and (end := await self._last_continuation(record)) != record:
            runs.append(await self._explain_linked(record := end, "continuation"))
        await self._add_children(runs, record)
        blamed = next((run for run in reversed(runs) if run.causes), None)
        attempts = await self._attempts(record)
        if attempts and (last := attempts[-1]).run_id != record.run_id:
            ending = last.status.temporal_name if last.status else "unknown"
            self._notes.append(
                f"The workflow was retried. Attempt {last.attempt} ended as {ending}."
            )
        root = blamed.causes[-1] if blamed else None
        return Explanation(_summary(runs, blamed), runs, root, attempts, self._notes)

    async def _explain_one(self, record: Record) -> tuple[RunExplanation, Events]:
        history = await self._archive.stored_history(record)
        events: Events = await history.compute(history.parsed)
        events.add_pending(await self._pending.of(record))
        if self._codec:
            await _decode_failures(self._codec, record.namespace, events)
        run = await history.compute(lambda: explain_run(record, events, spans_of(events)))
        if run.causes_left_out:
            self._notes.append(
                f"{run.causes_left_out:,} causes are left out of the middle of a long chain. "
                f"The last event of run {run.run_id} has them all."
            )
        return run, events

    async def _explain_linked(
        self, record: Record, relation: Literal["continuation", "child"]
    ) -> RunExplanation:
        run, _ = await self._explain_one(record)
        run.relation = relation
        self._notes += filter(None, [incompleteness(record)])
        return run

    async def _add_children(self, runs: list[RunExplanation], parent: Record) -> None:
        while (origin := runs[-1].origin) and origin.child:
            key = origin.child.key
            if len(runs) >= _MAX_CHILD_DEPTH:
                self._notes.append(f"The children go deeper. To go on, explain the {key}.")
                return
            namespace = self._archive.linked_namespace(parent.namespace, key.namespace)
            if not (child := await self._linked(key._replace(namespace=namespace), "child")):
                return
            origin.attempts = child.attempt
            if child.previous_run_id:
                how = "was retried" if (child.attempt or 1) > 1 else "continued as new"
                self._notes.append(
                    f"The child {child.workflow_id!r} {how}, and this tells of its last run. "
                    f"The run before was {child.previous_run_id}."
                )
            runs.append(await self._explain_linked(parent := child, "child"))

    async def _linked(self, key: RunKey, relation: str) -> Record | None:
        try:
            record = await self._archive.describe(*key) if key.run_id else None
        except Forbidden:
            self._notes.append(f"You may not read the {relation}, {key}.")
            return None
        except NotFound:
            record = None
        if record and record.state is State.ARCHIVED:
            return record
        self._notes.append(f"The {relation}, {key}, is not in the archive.")
        return None

    async def _last_continuation(self, record: Record) -> Record:
        links = 0
        while record.status is Status.CONTINUED_AS_NEW and record.next_run_id:
            if links and (record.archival.failure_reason or record.cron_schedule):
                break
            if links >= _MAX_LINKS:
                self._notes.append(f"The chain is longer. To go on, explain run {record.run_id}.")
                break
            following = await self._linked(
                record.key._replace(run_id=record.next_run_id), "continuation"
            )
            if not following:
                break
            record, links = following, links + 1
        if links:
            self._notes.append(f"The run continued as new; this follows {links} such links.")
        return record

    async def _attempts(self, record: Record) -> list[Attempt]:
        chain = [record]
        while (
            (first := chain[0]).previous_run_id
            and (first.attempt or 1) > 1
            and len(chain) < _ATTEMPTS_SHOWN
        ):
            if not (
                earlier := await self._linked(
                    first.key._replace(run_id=first.previous_run_id), "earlier attempt"
                )
            ):
                break
            chain.insert(0, earlier)
        if len(chain) >= _ATTEMPTS_SHOWN and (chain[0].attempt or 1) > 1:
            self._notes.append(f"For the attempts before these, explain run {chain[0].run_id}.")
        while (last := chain[-1]).next_run_id and last.archival.failure_reason:
            later = await self._linked(last.key._replace(run_id=last.next_run_id), "next run")
            # A cron schedule's next run starts again at attempt 1.
            if not later or (later.attempt or 1) == 1:
                break
            if len(chain) >= 2 * _ATTEMPTS_SHOWN:
                self._notes.append(f"For the attempts after these, explain run {last.run_id}.")
                break
            chain.append(later)
        return [
            Attempt(
                *run.key,
                attempt=run.attempt,
                status=run.status,
                failure_reason=run.archival.failure_reason,
            )
            for run in chain
            if len(chain) > 1
        ]


def _goes_on(record: Record, events: Events) -> bool:
    """Old servers also close as continued a run that failed, or that a cron schedule follows."""
    initiator = events.all[-1].workflow_execution_continued_as_new_event_attributes.initiator
    return (
        record.status is Status.CONTINUED_AS_NEW
        and not record.archival.failure_reason
        and initiator != ContinueAsNewInitiator.CONTINUE_AS_NEW_INITIATOR_CRON_SCHEDULE
    )


def _summary(runs: list[RunExplanation], blamed: RunExplanation | None) -> str:
    sentences = list(map(in_words, runs))
    if not blamed:
        sentences.insert(1, setbacks_in_words(runs[0]))
        return " ".join(filter(None, sentences))
    root = blamed.causes[-1]
    told = [f"Root cause: {cause_in_words(root)}"] if root.encoded or root.message else []
    if blamed.earlier:
        told.append(f"An earlier attempt failed with {cause_in_words(blamed.earlier[-1])}")
    return " ".join([*sentences, ". ".join(told)]).strip()


async def _decode_failures(codec: Codec, namespace: str, events: Events) -> None:
    """The codec's client takes events, so each failure that Describe gave travels in one."""
    activities = events.pending.pending_activities if events.pending else ()
    pending = [each.last_failure for each in activities if each.HasField("last_failure")]
    carriers = [
        HistoryEvent(
            event_type=EventType.EVENT_TYPE_ACTIVITY_TASK_FAILED,
            activity_task_failed_event_attributes=ActivityTaskFailedEventAttributes(failure=each),
        )
        for each in pending
    ]
    await codec.decode_failures(namespace, [*events.all, *carriers])
    for failure, carrier in zip(pending, carriers, strict=True):
        failure.CopyFrom(carrier.activity_task_failed_event_attributes.failure)
