"""What became of each run that was handed to the archiver."""

from enum import StrEnum

from histvault.model.record import Record, State


class Outcome(StrEnum):
    """What became of a run that was handed to the archiver."""

    ARCHIVED = "archived"
    ALREADY_ARCHIVED = "alreadyArchived"
    PENDING = "pending"
    SKIPPED = "skipped"
    ERASED = "erased"
    FAILED = "failed"
    LOST = "lost"
    ALREADY_LOST = "alreadyLost"


_OUTCOME_OF_STATE = {
    State.ARCHIVED: Outcome.ALREADY_ARCHIVED,
    State.PENDING: Outcome.PENDING,
    State.IN_PROGRESS: Outcome.PENDING,
    State.SKIPPED: Outcome.SKIPPED,
    State.ERASED: Outcome.ERASED,
    State.FAILED: Outcome.FAILED,
    State.RETRY_EXHAUSTED: Outcome.FAILED,
}


def outcome_of(record: Record) -> Outcome:
    """For a run that a batch has left as it found it."""
    return Outcome.ALREADY_LOST if record.archival.lost else _OUTCOME_OF_STATE[record.state]
