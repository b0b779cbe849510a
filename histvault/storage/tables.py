"""The folder of the tables behind `sql` and the reports, which commands and the server share."""

import asyncio
import fcntl
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec

from histvault.errors import Damaged, Outage, Refusal
from histvault.model.link import Link
from histvault.storage import layout
from histvault.storage.ledger.ledger import Ledger
from histvault.storage.stores.folder import FolderStore

# The last entry of the ledger whose deletions the tables reflect.
_SEEN = "_ledger.json"
_EVERY_NAMESPACE = f"{layout.PACKS}*/"


@asynccontextmanager
async def locked(folder: Path, *, exclusive: bool) -> AsyncIterator[None]:
    """So that no process on this machine sees another's half-done work."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise Outage(f"The folder {folder}", error) from None
    try:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(
                    descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB
                )
                break
            await asyncio.sleep(0.05)
        yield
    finally:
        os.close(descriptor)


async def forget_deleted_runs(tables: Path, ledger: Ledger) -> None:
    """Delete the files of days on which runs have been erased or have expired, by any process.

    The catalog must have caught up with the ledger, or the files could be made again as they were.
    """
    head = ledger.head
    if not tables.exists() or (seen := _seen_in(tables)) == head:
        return
    # Another process may have got further than this one.
    if seen and seen.number > head.number:
        await ledger.refresh()
        if seen.number <= ledger.head.number:
            return
    prefixes = set[str]()
    try:
        if seen is None:
            prefixes.add(_EVERY_NAMESPACE)
        else:
            async for entry, _, _ in ledger.entries(seen, head):
                prefixes |= entry.deleted_days()
    except Damaged:
        prefixes.add(_EVERY_NAMESPACE)
    if prefixes:
        async with locked(tables, exclusive=True):
            for prefix in prefixes:
                is_day = prefix.count("/") > 1
                folder = layout.table_folder_of(prefix) if is_day else f"{prefix}*"
                for file in tables.glob(f"*/{folder}/*"):
                    await FolderStore(tables).delete(str(file.relative_to(tables)))
    # A reader may lack the right to write here, and then only looks again next time.
    with suppress(Refusal):
        await mark_seen(tables, head)


def _seen_in(tables: Path) -> Link | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((tables / _SEEN).read_bytes(), type=Link)
    return None


async def mark_seen(tables: Path, head: Link) -> None:
    await FolderStore(tables).put(_SEEN, msgspec.json.encode(head))
