"""Explaining a run through its continuations, retries and children."""

from typing import Protocol

from histvault.enrich.events import Events
from histvault.enrich.explanation import Cause, RunExplanation, RunLink, explain_run, in_words
from histvault.errors import Forbidden, NotFound
from histvault.model.record import Record, State
from histvault.model.runs import Json, RunKey, Status
from histvault.retrieval.codec import Codec
from histvault.retrieval.history import StoredHistory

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
    # The run asked about, or its last continuation; then the child that failed it, and so on.
    runs: list[RunExplanation]
    root_cause: Cause | None = None
    # All attempts, where the workflow was retried.
    attempts: list[Attempt] = []
    notes: list[str] = []


class Runs(Protocol):
    """The part of an archive that an explanation reads."""

    async def describe(self, namespace: str, workflow_id: str, run_id: str) -> Record: ...
    async def stored_history(self, record: Record) -> StoredHistory: ...
    def linked_namespace(self, own: str, named: str) -> str: ...


class Explainer:
    """The maker of one explanation, which follows the links between runs."""

    def __init__(self, archive: Runs, codec: Codec | None) -> None:
        self._archive, self._codec = archive, codec
        self._notes: list[str] = []

    async def explain(self, record: Record) -> Explanation:
        record = await self._last_continuation(record)
        runs = [await self._explain_one(parent := record)]
        while (origin := runs[-1].origin) and origin.child and len(runs) < _MAX_CHILD_DEPTH:
            key = origin.child.key
            namespace = self._archive.linked_namespace(parent.namespace, key.namespace)
            if not (child := await self._linked(key._replace(namespace=namespace), "child")):
                break
            runs.append(await self._explain_one(parent := child))
        root = next((run.causes[-1] for run in reversed(runs) if run.causes), None)
        sentences = list(map(in_words, runs))
        if root and root.encoded:
            sentences.append(f"Root cause: {root.type}, whose message a codec has encoded.")
        elif root and root.message:
            sentences.append(f"Root cause: {root.type}: {root.message[:500]}")
        attempts = await self._attempts(record)
        if attempts and (last := attempts[-1]).run_id != record.run_id:
            ending = last.status.temporal_name if last.status else "unknown"
            self._notes.append(
                f"The workflow was retried. Attempt {last.attempt} ended as {ending}."
            )
        return Explanation(" ".join(sentences), runs, root, attempts, self._notes)

    async def _explain_one(self, record: Record) -> RunExplanation:
        history = await self._archive.stored_history(record)
        events: Events = await history.compute(history.parsed)
        if self._codec:
            await self._codec.decode_failures(record.namespace, events.all)
        return await history.compute(lambda: explain_run(record, events, history.spans(events)))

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
        while (
            record.status is Status.CONTINUED_AS_NEW and record.next_run_id and links < _MAX_LINKS
        ):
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
        while (last := chain[-1]).next_run_id and last.status in (Status.FAILED, Status.TIMED_OUT):
            later = await self._linked(last.key._replace(run_id=last.next_run_id), "next run")
            # A cron schedule's next run starts again at attempt 1.
            if not later or (later.attempt or 1) == 1 or len(chain) >= 2 * _ATTEMPTS_SHOWN:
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
