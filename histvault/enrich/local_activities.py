"""Reading the markers that SDKs record for local activities."""

from typing import Any, NamedTuple

from temporalio.api.history.v1 import MarkerRecordedEventAttributes

from histvault.enrich.payloads import plain_json

LOCAL_MARKERS = ("core_local_activity", "LocalActivity")


class Round(NamedTuple):
    """The attempts of a local activity that one marker stands for."""

    id: str
    type: str
    # The number of the last of them.
    attempt: int
    # A timer follows, and then another round.
    backs_off: bool
    # When the first round was scheduled, in the SDK's own form. Go does not say.
    began: Any


def round_of(marker: MarkerRecordedEventAttributes) -> Round:
    data, meta = (_detail(marker, name) for name in ("data", "meta"))
    facts = {**(data if isinstance(data, dict) else {}), **(meta if isinstance(meta, dict) else {})}
    # The core SDKs, Go and Java each name these differently. A codec can hide them all.
    kind = facts.get("activity_type") or facts.get("ActivityType") or _detail(marker, "type")
    name = facts.get("activity_id") or facts.get("ActivityID") or _detail(marker, "activityId")
    attempt = facts.get("attempt") or facts.get("Attempt") or facts.get("atpt")
    backoff = facts.get("backoff") or facts.get("Backoff")
    # Go writes -1 where there is no retry.
    backs_off = backoff > 0 if isinstance(backoff, int | float) else bool(backoff)
    return Round(
        str(name or ""),
        str(kind or ""),
        attempt if type(attempt) is int and 0 < attempt < 2**31 else 1,
        backs_off and marker.HasField("failure"),
        facts.get("original_schedule_time") or facts.get("firstSkd"),
    )


def _detail(marker: MarkerRecordedEventAttributes, name: str) -> Any:
    payloads = marker.details[name].payloads if name in marker.details else None
    return plain_json(payloads[0]) if payloads else None
