"""Getting a run's history from Temporal, and telling whether it is news."""

import asyncio
from contextlib import suppress

from google.protobuf.message import DecodeError

from histvault.errors import NamespaceError
from histvault.model.rank import quality_of
from histvault.model.record import Record
from histvault.model.runs import RunKey
from histvault.runtime.logs import log
from histvault.storage.packs.format import Entry
from histvault.storage.packs.indexing import Parsed
from histvault.temporal.client import Description, Temporal
from histvault.temporal.facts import NOTHING_PENDING
from histvault.temporal.rpc import Refused, RunGone

_FETCHES_OF_INCOMPLETE_HISTORY = 3


async def best_history(temporal: Temporal, key: RunKey, *, outline_only: bool) -> Parsed | None:
    """The most complete history that Temporal gives, or None if the run is still open."""
    best = Parsed(await temporal.history(key), outline_only=outline_only)
    if not best.outline.status and (await temporal.describe(key)).status is None:
        return None
    for attempt in range(1, _FETCHES_OF_INCOMPLETE_HISTORY):
        if best.outline.whole:
            break
        await asyncio.sleep(0.1 * attempt)
        # What we have is better than nothing, whatever happens to the run now.
        with suppress(RunGone, Refused):
            again = Parsed(await temporal.history(key), outline_only=outline_only)
            best = max(best, again, key=lambda each: (each.outline.whole, each.outline.length))
    if not best.history:
        raise Refused("Temporal returned an empty history.")
    if not best.outline.whole:
        log.warning("Temporal's history is incomplete", **key._asdict())
    return best


async def description_if_needed(
    temporal: Temporal, key: RunKey, parsed: Parsed
) -> Description | None:
    """Only Describe knows how far the work had come that the run's close cut short."""
    if parsed.events and parsed.events.may_have_pending_work:
        try:
            return await temporal.description(key)
        # The history matters far more, and is already here.
        except (RunGone, Refused, NamespaceError, DecodeError) as error:
            log.warning("a run's pending work is not kept", **key._asdict(), cause=str(error))
    return None


def pending_to_keep(described: Description | None, parsed: Parsed) -> bytes:
    """That nothing was pending is worth keeping only where the events suggest otherwise."""
    if not described:
        return b""
    has_open_work = parsed.events and parsed.events.has_open_work
    return described.pending or (NOTHING_PENDING if has_open_work else b"")


def is_another_ending(entry: Entry, parsed: Parsed, archived: Record) -> bool:
    """Hints can be wrong for good, so a history that is no different is not stored again."""
    new, old = quality_of(entry), quality_of(archived.archival)
    is_longer = parsed.outline.length > (archived.history_length or 0)
    is_changed = parsed.outline.whole and (
        parsed.outline.length != archived.history_length or entry.close_time != archived.close_time
    )
    return new > old or (new == old and (is_longer or is_changed))
