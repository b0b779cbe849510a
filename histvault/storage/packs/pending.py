"""Reading what Describe said of a run's pending work, which lies in its pack's envelope."""

from histvault.errors import Damaged, NotFound
from histvault.model.record import Record
from histvault.model.runs import RunKey
from histvault.storage.packs.histories import PackFinder
from histvault.storage.packs.reader import PackRef, read_envelope
from histvault.storage.repository import Repository


class PendingWork:
    """A reader that keeps one pack's share, since neighbouring runs are read together."""

    def __init__(self, repo: Repository) -> None:
        self._repo = repo
        self._pack, self._of_run = "", dict[RunKey, bytes]()

    async def of(self, record: Record) -> bytes:
        """Empty, at no cost, for a run that has none. Raises Damaged."""
        if not record.has_pending_work:
            return b""
        if record.archival.storage_path != self._pack:
            await self._read(record)
        if pending := self._of_run.get(record.key):
            return pending
        # Upkeep has moved the run since its record was read.
        if best := await PackFinder(self._repo, {record.key}).best_copy(record):
            return best[0].entry.pending
        raise Damaged(f"Cannot read the pack of the {record.key}. Try `histvault verify --repair`.")

    async def _read(self, record: Record) -> None:
        store, name = (
            self._repo.store_with_id(record.archival.store_id),
            record.archival.storage_path,
        )
        self._pack, self._of_run = name, {}
        async for found, size in store.list(name.rpartition("/")[0] + "/"):
            if found == name:
                try:
                    pack = await read_envelope(PackRef(store, name, size))
                except (NotFound, Damaged):
                    return
                entries = zip(pack.keys, pack.envelope.runs, strict=True)
                self._of_run = {key: entry.pending for key, entry in entries if entry.pending}
