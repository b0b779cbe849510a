"""What a value in a filter means for a field of a given type."""

import math
import re
from decimal import Decimal

from histvault.errors import BadInput, suggest
from histvault.filters.fields import FIELDS, STATE, STATUS
from histvault.filters.tree import Field, Value
from histvault.model.record import State
from histvault.model.runs import Status
from histvault.model.times import EPOCH, MICROSECOND, parse_duration, parse_time

_DURATION = FIELDS["durationNanos"]
# Valid in Temporal, and true of no archived run.
_OPEN_STATUSES = ("UNSPECIFIED", "RUNNING", "PAUSED")
_STATUS_OF_NUMBER = ["UNSPECIFIED", "RUNNING", *Status, "PAUSED"]
_MAX_NANOS = 2**63 - 1
_NANOS_PER_UNIT = {
    "ns": 1,
    **dict.fromkeys(("us", "\u00b5s", "\u03bcs"), 10**3),
    "ms": 10**6,
    **{unit: seconds * 10**9 for unit, seconds in {"s": 1, "m": 60, "h": 3600, "d": 86400}.items()},
}
_GO_DURATION_PART = rf"(\d{{1,30}}(?:\.\d{{0,30}})?|\.\d{{1,30}})({'|'.join(_NANOS_PER_UNIT)})"
_EXAMPLE = {
    "Int": "a number",
    "Double": "a number",
    "Bool": "true or false",
    "Datetime": "a time in quotes, such as '2026-03-01' or '2026-03-01T09:30:00Z'",
}


def value_for(field: Field, text: str, *, is_quoted: bool) -> Value:
    if field == STATUS:
        if re.fullmatch(r"\+?0{0,9}[0-8]", text):
            return str(_STATUS_OF_NUMBER[int(text)])
        name = text.upper().removeprefix("WORKFLOW_EXECUTION_STATUS_")
        return name if name in _OPEN_STATUSES else Status.parse(text).value
    if field == STATE:
        states = {state.replace("_", ""): state.value for state in State}
        if state := states.get(re.sub(r"[\s_-]", "", text).upper()):
            return state
        raise BadInput(f"{text!r} is not an archival state.{suggest(text, states.values())}")
    if field == _DURATION and is_quoted and _number(text) is None:
        return max(-_MAX_NANOS, min(_nanos(text), _MAX_NANOS))
    if field.type in ("Keyword", "KeywordList", "Text"):
        return text
    if field.type == "Bool" and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if field.type == "Datetime" and is_quoted:
        return parse_time(text)
    if field.type == "Datetime" and isinstance(nanos := _number(text), int):
        return EPOCH + nanos // 1000 * MICROSECOND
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


def _nanos(text: str) -> int:
    """Of a duration as Go writes it, as a clock shows it, or as histvault's settings do."""
    if clock := re.fullmatch(r"(\d+):(\d\d?):(\d\d?)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    if not re.fullmatch(f"[-+]?(?:{_GO_DURATION_PART})+", text):
        return parse_duration(text) // MICROSECOND * 1000
    parts = re.findall(_GO_DURATION_PART, text)
    nanos = sum(int(Decimal(number) * _NANOS_PER_UNIT[unit]) for number, unit in parts)
    return -nanos if text[0] == "-" else nanos
