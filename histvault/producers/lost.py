"""Asking Temporal again about runs that are recorded as lost."""

from contextlib import suppress

from histvault.filters.tree import Filter
from histvault.model.runs import RunKey
from histvault.runtime.tasks import read_ahead
from histvault.storage.namespaces import admit
from histvault.storage.repository import Repository
from histvault.temporal.client import Temporal
from histvault.temporal.rpc import RunGone

_DESCRIBES_AT_ONCE = 16


async def still_in_temporal(repo: Repository, temporal: Temporal, where: Filter) -> RunKey | None:
    """The first such run. Raises NamespaceError if this is not the Temporal that had them."""

    async def is_there(key: RunKey) -> bool:
        await admit(repo, await temporal.namespace(key.namespace))
        with suppress(RunGone):
            await temporal.describe(key)
            return True
        return False

    async for records in repo.catalog.scan(where):
        keys = [
            record.key for record in records if not repo.summary.namespace(record.namespace).retired
        ]
        async for key, found in read_ahead(keys, is_there, _DESCRIBES_AT_ONCE):
            if found:
                return key
    return None
