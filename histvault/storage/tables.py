"""The folder of the tables behind `sql` and the reports, which commands and the server share."""

import asyncio
import fcntl
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from histvault.errors import Outage
from histvault.storage import layout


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


async def forget_tables(tables: Path, prefixes: Iterable[str]) -> None:
    """Delete the files that were made from the packs under these prefixes."""
    if not tables.exists():
        return
    async with locked(tables, exclusive=True):
        for prefix in prefixes:
            is_namespace = prefix == layout.namespace_prefix_of(prefix)
            folder = f"{prefix}*" if is_namespace else layout.table_folder_of(prefix)
            for file in tables.glob(f"*/{folder}/*"):
                file.unlink(missing_ok=True)
