"""What a value in a filter means for a field of a given type."""

import math
import re
from datetime import timedelta

from histvault.errors import BadInput, suggest
from histvault.filters.fields import FIELDS, STATE, STATUS
from histvault.filters.tree import Field, Value
from histvault.model.record import State
from histvault.model.runs import Status
from histvault.model.times import MICROSECOND, parse_duration, parse_time

_DURATION = FIELDS["durationNanos"]
# Valid in Temporal, and true of no archived run.
_OPEN_STATUSES = ("RUNNING", "PAUSED")
_STATUS_OF_NUMBER = dict(enumerate(["RUNNING", *Status, "PAUSED"], 1))
_EXAMPLE = {
    "Int": "a number",
    "Double": "a number",
    "Bool": "true or false",
    "Datetime": "a time in quotes, such as '2026-03-01' or '2026-03-01T09:30:00Z'",
}


def value_for(field: Field, text: str, *, is_quoted: bool) -> Value:
    if field == STATUS:
        if text.isdecimal() and len(text) == 1 and int(text) in _STATUS_OF_NUMBER:
            return str(_STATUS_OF_NUMBER[int(text)])
        return text.upper() if text.upper() in _OPEN_STATUSES else Status.parse(text).value
    if field == STATE:
        states = {state.replace("_", ""): state.value for state in State}
        if state := states.get(re.sub(r"[\s_-]", "", text).upper()):
            return state
        raise BadInput(f"{text!r} is not an archival state.{suggest(text, states.values())}")
    if field == _DURATION and is_quoted and not text.isdecimal():
        return min(_duration(text) // MICROSECOND * 1000, 2**63 - 1)
    if field.type in ("Keyword", "KeywordList", "Text"):
        return text
    if field.type == "Bool" and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if field.type == "Datetime" and is_quoted:
        return parse_time(text)
    if field.type in ("Int", "Double") and (number := _number(text)) is not None:
        if field.type == "Double":
            return float(number)
        if abs(number) < 2**63:
            return number
    raise BadInput(f"this field takes {_EXAMPLE[field.type]}, not {text[:100]!r}.")


def _number(text: str) -> int | float | None:
    try:
        number = int(text) if re.fullmatch(r"[-+]?\d{1,19}", text) else float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _duration(text: str) -> timedelta:
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        text = "{}h{}min{}s".format(*clock.groups())
    return parse_duration(text)
