"""An explanation as sentences."""

from histvault.enrich.bounds import shortened
from histvault.enrich.explanation import Cause, Origin, RunExplanation, Setback
from histvault.enrich.spans import kind_in_words
from histvault.model.runs import Status

_MESSAGE_CHARACTERS = 500
_SETBACKS_IN_WORDS = 3


def in_words(run: RunExplanation) -> str:
    ending = (run.status or "is incomplete").lower().replace("_", " ")
    was = "was " if run.status in (Status.CANCELED, Status.TERMINATED) else ""
    if run.status is Status.CONTINUED_AS_NEW and run.causes:
        ending = "failed and continued as new"
    who = f"{run.workflow_type} {run.workflow_id!r}"
    if run.relation == "continuation":
        who = f"Its later run {run.run_id}"
    sentence = f"{who} {was}{ending}"
    if run.relation == "child" and (run.attempt or 1) > 1:
        sentence += f" on attempt {run.attempt}"
    if not (origin := run.origin):
        return f"{sentence}."
    return f"{sentence}{_origin_in_words(origin)} (event {origin.event_id})."


def _origin_in_words(origin: Origin) -> str:
    if origin.kind == "workflow":
        return ""
    if origin.kind == "pause":
        return f" while it was paused: {origin.name!r}" if origin.name else " while it was paused"
    what, attempts = f"{kind_in_words(origin.kind)} {origin.name}".strip(), origin.attempts or 1
    if origin.unfinished or origin.kind == "workflowTask":
        link = "while waiting for" if origin.unfinished else "because of"
        return f" {link} {what}" + (f", which was at attempt {attempts}" if attempts > 1 else "")
    return f" because of {what}" + (f", after {attempts} attempts" if attempts > 1 else "")


def cause_in_words(cause: Cause) -> str:
    if cause.encoded:
        return f"{cause.type}, whose message a codec has encoded"
    message = shortened(cause.message, _MESSAGE_CHARACTERS)
    return f"{cause.type}: {message}" if message else cause.type


def setback_in_words(setback: Setback) -> str:
    what = f"{kind_in_words(setback.kind)} {setback.name}".strip()
    ending, attempts = setback.status.lower().replace("_", " "), setback.attempts or 1
    ending = f"was {ending}" if setback.status in ("UNFINISHED", "CANCELED") else ending
    words = f"{what} {ending}{f' on attempt {attempts}' if attempts > 1 else ''}"
    if not setback.cause:
        return f"{words} (event {setback.event_id})"
    link = "with" if setback.status in ("FAILED", "TIMED_OUT") else "after"
    return f"{words} (event {setback.event_id}) {link} {cause_in_words(setback.cause)}"


def setbacks_in_words(run: RunExplanation) -> str:
    told = list(map(setback_in_words, run.setbacks[:_SETBACKS_IN_WORDS]))
    if rest := len(run.setbacks) + run.setbacks_left_out - len(told):
        told.append(f"and {rest:,} more, which are among the history's failures")
    return f"On the way, {'; '.join(told)}." if told else ""
