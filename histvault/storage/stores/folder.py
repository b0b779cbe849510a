"""A store in a local folder."""

import errno
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from histvault.errors import Outage, Refusal, ServiceError
from histvault.storage.layout import MARKER, PARTIAL_SUFFIX
from histvault.storage.stores.base import Listed, NameTaken, Store

_REFUSALS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOTSUP)


class FolderStore(Store):
    """A store in a local folder."""

    provider = "folder"
    quick_read_bytes = 256 * 1024
    checks_clock = False

    def __init__(self, root: Path) -> None:
        super().__init__(str(root))
        self._root = root

    def _kind_of(self, error: Exception) -> type[ServiceError]:
        return Refusal if getattr(error, "errno", None) in _REFUSALS else Outage

    def _create(self) -> None:
        # Histories hold payloads, so a new store is its owner's alone.
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        _sync_folder(self._root.parent)

    def _put(self, name: str, data: bytes) -> None:
        self._write(name, data, os.replace)

    def _put_new(self, name: str, data: bytes) -> None:
        self._write(name, data, _link)

    def _fingerprint(self) -> str:
        return f"{self._root.stat().st_ino} {(self._root / MARKER).stat().st_mtime_ns}"

    def _write(self, name: str, data: bytes, publish: Callable[[Path, Path], None]) -> None:
        path, mode = self._root / name, 0o700 if self.is_private else 0o777
        folders = [self._root / parent for parent in Path(name).parents]
        # The root is never made here: if it is gone, its disk may have been unmounted.
        for folder in reversed(folders[:-1]):
            folder.mkdir(mode, exist_ok=True)
        partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
        try:
            with open(
                partial, "xb", opener=lambda path, flags: os.open(path, flags, mode & 0o666)
            ) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            publish(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        for folder in folders:
            _sync_folder(folder)

    def _get(self, name: str, start: int, length: int | None) -> bytes:
        with (self._root / name).open("rb") as file:
            file.seek(start)
            return file.read(length)

    def _list(self, prefix: str) -> Iterator[Listed]:
        return self._walk(prefix[: prefix.rfind("/") + 1], prefix)

    def _walk(self, folder: str, prefix: str) -> Iterator[Listed]:
        found = {}
        # Any other error is raised: a folder that cannot be read must not look empty.
        with suppress(FileNotFoundError), os.scandir(f"{self._root}/{folder}") as entries:
            found = {folder + entry.name + "/" * entry.is_dir(): entry for entry in entries}
        for name in sorted(name for name in found if name.startswith(prefix)):
            if name.endswith("/"):
                yield from self._walk(name, prefix)
            else:
                with suppress(FileNotFoundError):
                    yield Listed(name, found[name].stat().st_size)

    def _delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            (self._root / name).unlink()
            _sync_folder((self._root / name).parent)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except FileExistsError:
        raise NameTaken from None


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
