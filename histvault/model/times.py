"""Times and durations, as stored and as people type them."""

import re
from datetime import UTC, datetime, timedelta

from histvault.errors import BadInput

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
MILLISECOND = timedelta(milliseconds=1)
# By how much the clocks of two machines may differ without either being called wrong.
CLOCK_TOLERANCE = timedelta(minutes=1)

_SECONDS_PER_UNIT = {
    name: seconds
    for seconds, names in {
        0.001: "ms millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        7 * 86400: "w week weeks",
        # Rounded up, so that "keep for 7 years" never ends a leap day early.
        366 * 86400: "y yr yrs year years",
    }.items()
    for name in names.split()
}
_PART = r"(\d+(?:\.\d+)?)\s*([a-zA-Z]+)\s*"
_LONGEST_SECONDS = 1000 * _SECONDS_PER_UNIT["y"]


def now() -> datetime:
    return datetime.now(UTC)


def whole_second(time: datetime) -> datetime:
    return time.replace(microsecond=0)


def to_micros(time: datetime) -> int:
    return (time - EPOCH) // MICROSECOND


def rfc3339(time: datetime) -> str:
    return time.astimezone(UTC).isoformat().replace("+00:00", "Z")


def parse_duration(text: str) -> timedelta:
    parts = re.findall(_PART, text) if re.fullmatch(f"(?:{_PART})+", text.strip()) else []
    # A capital M is months to some people and minutes to others.
    if not parts or any(unit == "M" or unit.lower() not in _SECONDS_PER_UNIT for _, unit in parts):
        raise BadInput(
            f"{text!r} is not a duration. Write a number and a unit (ms, s, min, h, d, w or y), "
            "such as 90s, 1h30min or 7d."
        )
    seconds = sum(float(number) * _SECONDS_PER_UNIT[unit.lower()] for number, unit in parts)
    if seconds > _LONGEST_SECONDS:
        raise BadInput(f"{text!r} is longer than the limit of 1000 years.")
    return timedelta(seconds=seconds)


def parse_time(text: str) -> datetime:
    """An ISO 8601 date or time, in UTC unless it has an offset."""
    try:
        time = datetime.fromisoformat(text.strip().upper())
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise BadInput(
            f"{text!r} is not a time. Write it as 2026-03-01 or 2026-03-01T09:30:00+05:30."
        ) from None


def parse_time_or_age(text: str) -> datetime:
    """A time, or a duration that counts back from now."""
    if re.match(r"\s*\d+(\.\d+)?\s*[a-zA-Z]", text):
        return now() - parse_duration(text)
    return parse_time(text)


def show_duration(duration: timedelta) -> str:
    seconds = duration.total_seconds()
    for unit, smaller in (("d", "h"), ("h", "min"), ("min", "s")):
        whole, rest = divmod(abs(seconds), _SECONDS_PER_UNIT[unit])
        if whole:
            sign = "-" if seconds < 0 else ""
            return f"{sign}{whole:.0f}{unit} {rest // _SECONDS_PER_UNIT[smaller]:.0f}{smaller}"
    return f"{seconds:.3g}s" if abs(seconds) >= 1 else f"{seconds * 1000:.0f}ms"


def is_in_the_future(time: datetime) -> bool:
    """Then it was written by a machine whose clock was ahead, and proves nothing."""
    return time > now() + CLOCK_TOLERANCE
