"""Telling whether a newer histvault has stored more than this one understands."""

from typing import Any

import msgspec

from histvault.errors import NewerFormat


def require_understood(what: str, encoded: bytes, decoded: Any) -> None:
    """Raises NewerFormat if writing `decoded` anew would drop a field of the JSON it came from."""
    again = msgspec.json.encode(decoded)
    if again != encoded and (
        unknown := _dropped(msgspec.json.decode(encoded), msgspec.json.decode(again))
    ):
        raise NewerFormat(
            f"{what} has the field {min(unknown)!r}, which this histvault does not know, so it "
            "will not be rewritten. Upgrade histvault."
        )


def _dropped(before: Any, after: Any) -> set[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        inner = [_dropped(before[name], after[name]) for name in before.keys() & after.keys()]
        return (before.keys() - after.keys()).union(*inner)
    if isinstance(before, list) and isinstance(after, list):
        return set().union(*map(_dropped, before, after))
    return set()
