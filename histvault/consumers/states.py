"""The archival state machine, as pure functions from a record to the next."""

from datetime import datetime, timedelta
from typing import Any

from histvault.model.close_event import CloseEvent, hints_of
from histvault.model.record import Archival, Record, State

# How many unfinished claims it takes for a run to be suspected of killing its process.
ALONE_FROM_TAKEOVER = 3
UNENRICHED_FROM_TAKEOVER = 4

ABANDONED_AFTER = timedelta(minutes=10)
DEFERRAL = timedelta(minutes=1)
_FIRST_RETRY = timedelta(seconds=10)
_LONGEST_RETRY = timedelta(hours=1)
# Nothing waits longer than this share of retention, which stays clear of the alert at two thirds.
USABLE_RETENTION = 0.6


def is_claimable(event: CloseEvent, record: Record | None, policy: str, now: datetime) -> bool:
    if record is None:
        return True
    at = record.archival
    is_due = event.due or (at.due_at is not None and at.due_at <= now)
    match record.state:
        case State.IN_PROGRESS:
            return True
        case State.FAILED:
            return is_due
        case State.PENDING if at.policy:
            return is_due or event.immediate or at.policy != policy
        case State.PENDING:
            has_closed_since = record.status is None and event.status is not None
            return is_due or event.immediate or has_closed_since
        case State.SKIPPED:
            return at.policy != policy
    return False


def claimed(event: CloseEvent, record: Record | None, claim: str, due_at: datetime) -> Record:
    before = record.archival if record else Archival(State.PENDING)
    hints = hints_of(record if record and not event.close_time else event)
    return Record(
        namespace=event.namespace,
        workflow_id=event.workflow_id,
        run_id=event.run_id,
        **hints,
        archival=Archival(
            State.IN_PROGRESS,
            due_at=due_at,
            claim=claim,
            attempts=before.attempts,
            takeovers=before.takeovers + (before.state is State.IN_PROGRESS),
            lost=before.lost,
        ),
    )


def _settled(record: Record, state: State, **changes: Any) -> Record:
    return record.with_archival(**{"state": state, "claim": None, "due_at": None, **changes})


def pending(
    record: Record, due_at: datetime, *, error: str | None = None, policy: str | None = None
) -> Record:
    """No attempt is spent: the run is open, delayed by policy, or its namespace is in trouble."""
    return _settled(record, State.PENDING, due_at=due_at, error=error, policy=policy)


def skipped(record: Record, policy: str) -> Record:
    return _settled(record, State.SKIPPED, policy=policy, lost=False)


def lost(record: Record) -> Record:
    error = "Temporal deleted the run before it was archived."
    return _settled(record, State.RETRY_EXHAUSTED, error=error, lost=True)


def failed(
    record: Record, error: str, max_attempts: int, retention: timedelta | None, now: datetime
) -> Record:
    attempts = record.archival.attempts + 1
    changes = {
        "attempts": attempts,
        "error": error,
        "takeovers": min(record.archival.takeovers, UNENRICHED_FROM_TAKEOVER),
    }
    if attempts >= max_attempts:
        return _settled(record, State.RETRY_EXHAUSTED, **changes)
    wait = min(_FIRST_RETRY * 2 ** min(attempts - 1, 20), _LONGEST_RETRY)
    return _settled(record, State.FAILED, due_at=due_in(wait, record, retention, now), **changes)


def revived(record: Record, now: datetime) -> Record:
    return _settled(record, State.PENDING, due_at=now, attempts=0)


def last_safe_time(close_time: datetime, retention: timedelta) -> datetime:
    return close_time + retention * USABLE_RETENTION


def due_in(
    wait: timedelta, run: Record | CloseEvent, retention: timedelta | None, now: datetime
) -> datetime:
    """After `wait`, or sooner if retention is running out, but not so soon that retries spin."""
    if not (run.close_time and retention):
        return now + wait
    return min(now + wait, max(last_safe_time(run.close_time, retention), now + _FIRST_RETRY))
