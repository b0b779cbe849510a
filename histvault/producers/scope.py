"""Which namespaces a process works on, where several Temporals may feed one archive."""

from contextlib import suppress

from histvault.errors import BadInput, NamespaceError
from histvault.runtime.tasks import run_all
from histvault.settings import Settings
from histvault.storage.repository import Repository
from histvault.temporal.client import Temporal
from histvault.temporal.rpc import Refused


async def chosen_namespaces(temporal: Temporal, settings: Settings) -> list[str]:
    """Raises, naming it, when one of them does not exist."""
    if settings.all_namespaces:
        try:
            return await temporal.namespace_names()
        except (NamespaceError, Refused) as error:
            raise BadInput(f"Cannot list namespaces, so name each with -n. {error}") from None
    names = list(dict.fromkeys(map(settings.archive_name, settings.namespaces))) or [
        temporal.default_namespace
    ]
    await run_all(map(temporal.namespace, names))
    return names


async def other_namespaces(temporal: Temporal, chosen: list[str]) -> list[str]:
    """As far as Temporal will say."""
    with suppress(NamespaceError, Refused):
        return [name for name in await temporal.namespace_names() if name not in chosen]
    return []


async def is_own(repo: Repository, temporal: Temporal, name: str) -> bool:
    """Whether the archive's namespace of this name is this Temporal's, or nobody's yet."""
    if not (known := repo.summary.namespace(name).id):
        return True
    with suppress(NamespaceError):
        return (await temporal.namespace(name)).id == known
    return False


async def scanned_namespaces(repo: Repository, temporal: Temporal) -> tuple[list[str], list[str]]:
    """Those that the archive counts on this Temporal for, and those of other clusters."""
    own, elsewhere = list[str](), list[str]()
    for name in sorted(repo.summary.live_namespaces):
        state = repo.summary.namespace(name)
        is_elsewhere = (
            name in repo.settings.archive_as
            or (state.temporal_name and repo.settings.archive_name(state.temporal_name) != name)
            or (
                state.cluster_ids
                and temporal.cluster_id not in state.cluster_ids
                and not await is_own(repo, temporal, name)
            )
        )
        (elsewhere if is_elsewhere else own).append(name)
    return own, elsewhere
