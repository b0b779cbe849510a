"""Reading the archive. Every interface is a thin layer over this."""

from collections.abc import AsyncIterator, Collection, Sequence

from histvault.errors import NotFound
from histvault.filters.fields import (
    ERROR,
    IS_ARCHIVED,
    NAMESPACE,
    NEWEST_FIRST,
    STATE,
    WORKFLOW_ID,
    in_namespaces,
)
from histvault.filters.tree import Exists, Filter, Order, all_of, is_in
from histvault.model import RunKey, canonical_run_id
from histvault.record import Record, State
from histvault.storage.catalogs.base import PAGE_SIZE
from histvault.storage.reading import read_history
from histvault.storage.status import NamespaceStatus, read_status
from histvault.storage.vault import Vault


class Archive:
    def __init__(self, vault: Vault) -> None:
        self._vault = vault

    async def records(
        self, where: Filter, limit: int | None = None, order: Sequence[Order] = ()
    ) -> AsyncIterator[list[Record]]:
        await self._vault.require_complete_catalog()
        after = None
        while limit is None or limit > 0:
            size = min(limit or PAGE_SIZE, PAGE_SIZE)
            page, after = await self._vault.catalog.search(
                where, (*order, *NEWEST_FIRST), size, after
            )
            yield page
            limit = limit and limit - len(page)
            if after is None:
                return

    async def count(self, where: Filter) -> int:
        await self._vault.require_complete_catalog()
        return sum(tally.runs for tally in await self._vault.catalog.tally(where))

    async def describe(self, namespace: str, workflow_id: str, run_id: str | None = None) -> Record:
        """A run's record in any state but ERASED. No run id means the latest archived run."""
        catalog = self._vault.catalog
        if run_id:
            key = RunKey(namespace, workflow_id, canonical_run_id(run_id))
            stored = (await catalog.get([key.digest])).get(key.digest)
            if stored and stored.record.state is State.ERASED:
                raise NotFound(f"The {key} was erased.")
            if stored:
                return stored.record
            await self._vault.require_complete_catalog()
            raise NotFound(f"The archive has no {key}.")
        await self._vault.require_complete_catalog()
        of_workflow = all_of(is_in(NAMESPACE, namespace), is_in(WORKFLOW_ID, workflow_id))
        for where in (all_of(IS_ARCHIVED, of_workflow), of_workflow):
            if records := (await catalog.search(where, NEWEST_FIRST, 1)).records:
                return records[0]
        raise NotFound(f"The archive has no run of {workflow_id!r} in namespace {namespace!r}.")

    async def history_bytes(self, record: Record) -> bytes:
        """Exactly what Temporal sent: one `temporal.api.history.v1.History`, checksum checked."""
        if record.state is not State.ARCHIVED:
            cause = f" {record.archival.error}" if record.archival.error else ""
            raise NotFound(f"The {record.key} is {record.state}, not archived.{cause}")
        return await read_history(self._vault, record)

    async def status(self, namespaces: Collection[str] | None) -> list[NamespaceStatus]:
        await self._vault.require_complete_catalog()
        return await read_status(self._vault.catalog, namespaces)

    async def troubled_runs(self, namespaces: Collection[str] | None, limit: int) -> list[Record]:
        """The latest runs whose archiving met an error."""
        unfinished = is_in(STATE, State.PENDING, State.FAILED, State.RETRY_EXHAUSTED)
        where = all_of(unfinished, Exists(ERROR), in_namespaces(namespaces))
        return (await self._vault.catalog.search(where, NEWEST_FIRST, limit)).records
