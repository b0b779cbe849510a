"""The marker: the one object that says to which archive a store belongs."""

import re
import secrets
from contextlib import suppress
from datetime import datetime

import msgspec

from histvault.errors import BadInput, Damaged, NotFound
from histvault.model.link import START, Link
from histvault.model.runs import FrozenJson
from histvault.storage import layout
from histvault.storage.stores import Store


class CopyState(FrozenJson, frozen=True):
    """How far `histvault copy` has brought a copy."""

    # The copy holds all that the archive held at this entry. Later entries do not count yet.
    until: Link = START
    completed_at: datetime | None = None
    # Packs that the archive has removed, and the copy may still hold.
    to_delete: list[str] = []
    # Days whose deleted packs may still be kept as old versions, with erased runs in them.
    to_scrub: list[str] = []


class Marker(FrozenJson, frozen=True):
    """The content of a store's marker."""

    archive_id: str
    store_id: str
    # So that a ledger which is gone is not mistaken for one that was never made.
    has_ledger: bool = False
    copy: CopyState | None = None


def new_id_of_copy() -> str:
    return f"copy-{secrets.token_hex(4)}"


def is_id_of_copy(store_id: str) -> bool:
    return re.fullmatch("copy-[0-9a-f]{8}", store_id) is not None


async def read_marker(store: Store) -> Marker | None:
    data = await store.get_if_there(layout.MARKER)
    try:
        return None if data is None else msgspec.json.decode(data, type=Marker)
    except msgspec.DecodeError as error:
        raise Damaged(
            f"{layout.MARKER} in {store.location} is damaged: {error}. "
            "Delete it and run `histvault rebuild`."
        ) from None


async def write_marker(store: Store, marker: Marker) -> None:
    await store.put(layout.MARKER, msgspec.json.encode(marker))


async def create_marker(store: Store, marker: Marker) -> Marker:
    """Returns the one that the store then has, which another process may have written first."""
    await store.create()
    await store.put_new(layout.MARKER, msgspec.json.encode(marker))
    return await read_marker(store) or marker


async def require_put_if_absent(store: Store) -> None:
    """Some S3-compatible stores ignore the condition, and would let the ledger fork."""
    if await store.put_new(layout.MARKER, await store.get(layout.MARKER)):
        raise BadInput(
            f"The store {store.location} overwrites an object when told to write it only if it is "
            "absent (If-None-Match: *), so it cannot hold the ledger. Upgrade or change its server."
        )


async def holds_anything(store: Store) -> bool:
    """Packs or a ledger, whether or not it has a marker."""
    with suppress(NotFound):
        for prefix in (layout.LEDGER, layout.PACKS):
            async for name, _ in store.list(prefix):
                if layout.is_pack(name) or layout.entry_number(name):
                    return True
    return False
