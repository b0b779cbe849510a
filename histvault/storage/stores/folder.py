"""A store in a local folder."""

import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from histvault.storage.layout import PARTIAL_SUFFIX
from histvault.storage.stores.base import Listed, Store


class FolderStore(Store):
    """A store in a local folder."""

    provider = "folder"
    quick_read_bytes = 256 * 1024

    def __init__(self, root: Path) -> None:
        super().__init__(str(root))
        self._root = root

    def _create(self) -> None:
        # Histories hold payloads, so a new store is its owner's alone.
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        _sync_folder(self._root.parent)

    def _put(self, name: str, data: bytes) -> None:
        path = self._root / name
        folders = [self._root / parent for parent in Path(name).parents]
        # The root is never made here: if it is gone, its disk may have been unmounted.
        for folder in reversed(folders[:-1]):
            folder.mkdir(exist_ok=True)
        partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
        try:
            with partial.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        for folder in folders:
            _sync_folder(folder)

    def _get(self, name: str, start: int, length: int | None) -> bytes:
        with (self._root / name).open("rb") as file:
            file.seek(start)
            return file.read(length)

    def _list(self, prefix: str) -> Sequence[Listed]:
        listing = []
        folders = [prefix[: prefix.rfind("/") + 1]]
        while folders:
            folder = folders.pop()
            # Any other error is raised: a folder that cannot be read must not look empty.
            with suppress(FileNotFoundError), os.scandir(f"{self._root}/{folder}") as entries:
                for entry in entries:
                    if not (name := folder + entry.name).startswith(prefix):
                        continue
                    if entry.is_dir():
                        folders.append(f"{name}/")
                    else:
                        with suppress(FileNotFoundError):
                            listing.append(Listed(name, entry.stat().st_size))
        return listing

    def _delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            (self._root / name).unlink()
            _sync_folder((self._root / name).parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
