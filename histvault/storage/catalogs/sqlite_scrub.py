"""Zeroing the unused middle of each page of a SQLite file, in a fraction of the time of a VACUUM.

`secure_delete` zeroes what is deleted, but not what stays behind when rows move between pages.
This runs as a process of its own, because closing a file drops all of a process's locks on it.
The page layout is that of https://www.sqlite.org/fileformat2.html#b_tree_pages.
"""

import os
import sqlite3
import struct
import sys
import time
from contextlib import closing
from typing import BinaryIO

_HEADER_BYTES_OF_TYPE = {2: 12, 5: 12, 10: 8, 13: 8}
# Other pages start with a page number, which from here on could pass for one of those types.
_MAX_PAGES = 2**25
_PAGES_AT_ONCE = 256
_PATIENCE_SECONDS = 30


def scrub(path: str) -> None:
    with (
        open(path, "r+b", buffering=0) as file,  # noqa: PTH123
        closing(sqlite3.connect(path, _PATIENCE_SECONDS, isolation_level=None)) as database,
    ):
        (pages,), (page_bytes,) = (
            database.execute(f"PRAGMA {name}").fetchone() for name in ("page_count", "page_size")
        )
        if pages >= _MAX_PAGES:
            database.execute("VACUUM")
        _lock_with_empty_log(database, path)
        if pages < _MAX_PAGES:
            _zero_gaps(file, page_bytes)
        # A commit makes every other connection forget the pages that it has cached.
        database.execute("INSERT OR REPLACE INTO notes VALUES ('scrubbed', randomblob(8))")
        database.execute("COMMIT")


def _lock_with_empty_log(database: sqlite3.Connection, path: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        database.execute("BEGIN IMMEDIATE")
        if not os.stat(f"{os.path.realpath(path)}-wal").st_size:  # noqa: PTH116
            # This connection's own cache holds pages as they were, too.
            database.execute("PRAGMA shrink_memory")
            return
        database.execute("ROLLBACK")
    raise sqlite3.OperationalError("another process keeps the write-ahead log in use")


def _zero_gaps(file: BinaryIO, page_bytes: int) -> None:
    zeros, position = bytes(page_bytes), page_bytes
    # The first page lists only the tables.
    while pages := os.pread(file.fileno(), _PAGES_AT_ONCE * page_bytes, position):
        for page in range(0, len(pages), page_bytes):
            if header_bytes := _HEADER_BYTES_OF_TYPE.get(pages[page]):
                cells, content = struct.unpack_from(">HH", pages, page + 3)
                start, end = page + header_bytes + 2 * cells, page + (content or 65536)
                if start < end <= page + page_bytes and pages[start:end] != zeros[: end - start]:
                    os.pwrite(file.fileno(), zeros[: end - start], position + start)
        position += len(pages)
    os.fsync(file.fileno())


if __name__ == "__main__":
    try:
        scrub(sys.argv[1])
    except (OSError, sqlite3.Error) as error:
        sys.exit(str(error))
