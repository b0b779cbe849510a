"""Finding the files to import: on disk, in a bucket, or on standard input."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from histvault.errors import BadInput
from histvault.settings import Settings, locate
from histvault.storage.stores import open_store

STANDARD_INPUT = "-"
MAX_FILE_BYTES = 1024**3
_NATIVE_PART = re.compile(r"(.*/history/.+/[0-9a-f-]{36}/-?\d+)/(\d+)")
_NATIVE_INDEX = re.compile(r"/visibility/(workflowID|workflowTypeName)/")
_HIDDEN = re.compile(r"/(\.|__MACOSX/)")
_NOT_HISTORIES = (".md", ".tsv", ".csv", ".partial", "/")

# Given where to start and how many bytes, or None for all.
Read = Callable[[int, int | None], Awaitable[bytes]]


class File(NamedTuple):
    """One history file, or all the parts of one history in native archival's S3 layout."""

    # Whole, because Cloud export names the namespace only in the path.
    path: str
    size: int
    parts: list[Read]

    async def read(self) -> list[bytes]:
        _check_size(self.size)
        return [await read(0, None) for read in self.parts]


async def list_files(location: str, settings: Settings) -> list[File]:
    if location == STANDARD_INPUT:
        return [await asyncio.to_thread(_piped, "stdin", 0)]
    scheme, is_url, rest = location.partition("://")
    if is_url and scheme.lower() != "file":
        place, _, options = rest.partition("?")
        bucket, _, prefix = place.partition("/")
        if not bucket:
            raise BadInput("it names no bucket")
        root = f"{scheme}://{bucket}"
        store = open_store(f"{root}?{options}", settings)
        files = [
            File(f"{root}/{name}", size, [partial(store.get, name)])
            async for name, size in store.list(prefix)
        ]
        return _histories(f"{root}/{prefix}".rstrip("/"), files)
    path = Path(locate(unquote(rest) if is_url else location, Path.cwd()))
    with _as_bad_input():
        if path.is_dir():
            return _histories(str(path), await asyncio.to_thread(list, _walk(path)))
        if path.is_file():
            return list(_walk(path))
        return [await asyncio.to_thread(_piped, str(path), path)]


def _histories(root: str, files: list[File]) -> list[File]:
    """Without what else a folder holds, and with the parts of each history joined."""
    groups: dict[str, list[tuple[int, File]]] = {}
    for file in sorted(files, key=lambda file: file.path):
        path = file.path
        if part := _NATIVE_PART.fullmatch(path):
            groups.setdefault(part[1], []).append((int(part[2]), file))
        elif not (
            _HIDDEN.search(path, len(root))
            or path.endswith(_NOT_HISTORIES)
            or _NATIVE_INDEX.search(path)
        ):
            groups[path] = [(0, file)]
    return [
        File(
            path,
            sum(file.size for _, file in group),
            [file.parts[0] for _, file in sorted(group, key=lambda each: each[0])],
        )
        for path, group in groups.items()
    ]


def _walk(path: Path, above: tuple[Path, ...] = ()) -> Iterator[File]:
    """Follows links, but not in circles. What cannot be read fails when it is read."""
    name = os.fsencode(path).decode(errors="replace")
    try:
        with _as_bad_input():
            size = path.stat().st_size
            if path.is_file():
                yield File(name, size, [partial(_read, path)])
            elif not path.is_dir():
                raise BadInput("it is not a regular file")
            elif (real := path.resolve()) not in above:
                for child in list(path.iterdir()):
                    yield from _walk(child, (*above, real))
    except BadInput as error:
        yield File(name, 0, [partial(_fail, error)])


async def _read(path: Path, start: int, length: int | None) -> bytes:
    with _as_bad_input(), path.open("rb") as file:
        file.seek(start)
        return await asyncio.to_thread(file.read, length)


async def _fail(error: BadInput, *_: object) -> bytes:
    raise error


def _piped(name: str, source: Path | int) -> File:
    """Held in memory, since it can be read only once."""
    with _as_bad_input(), open(source, "rb", closefd=source != 0) as file:
        if file.isatty():
            raise BadInput("it is a terminal, and nothing is piped to it")
        data = file.read(MAX_FILE_BYTES + 1)
    _check_size(len(data))

    async def read(start: int, length: int | None) -> bytes:
        return data[start : None if length is None else start + length]

    return File(name, len(data), [read])


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise BadInput("it is over the limit of 1 GiB")


@contextmanager
def _as_bad_input() -> Iterator[None]:
    """A file that cannot be read is one bad file, and no outage to wait out."""
    try:
        yield
    except FileNotFoundError:
        raise BadInput("it does not exist") from None
    except OSError as error:
        raise BadInput(f"it cannot be read: {error.strerror or error}") from None
