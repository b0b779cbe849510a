"""What a bucket with versioning keeps of the packs that were deleted from it."""

from collections.abc import Awaitable, Callable

from histvault.errors import Damaged, Refusal
from histvault.storage.stores import Store
from histvault.storage.stores.base import Version


async def delete_old_versions(
    store: Store, prefix: str, must_go: Callable[[Version], Awaitable[bool]] | None = None
) -> dict[str, str]:
    """Returns those that had to stay, as under Object Lock, with the cause."""
    staying = {}
    try:
        versions = await store.old_versions(prefix)
    except Refusal as refusal:
        return {prefix: f"Its old versions cannot be listed. {refusal}"}
    for version in versions:
        try:
            if not must_go or await must_go(version):
                await store.delete_version(version)
        except (Refusal, Damaged) as refusal:
            staying[f"{version.name} (version {version.id})"] = str(refusal)
    return staying
