"""The mark that leads from a run that histvault started to the archived run that it repeats."""

from histvault.enrich.events import Events
from histvault.enrich.summary import last_reset

_LABEL = "histvault rerun of "


def rerun_label(run_id: str) -> str:
    """The identity of a start, or the reason of a reset. Unlike a memo, no codec has to read it."""
    return _LABEL + run_id


def rerun_origin(events: Events) -> str | None:
    """The id of the run, of the same workflow id, that this one is a rerun of."""
    label = events.all[0].workflow_execution_started_event_attributes.identity
    if (reset := last_reset(events)) is not None:
        label = reset.workflow_task_failed_event_attributes.failure.message
    return label.removeprefix(_LABEL) if label.startswith(_LABEL) else None
