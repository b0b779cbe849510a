"""What a bucket with versioning keeps of the packs that were deleted from it."""

from histvault.errors import Refusal
from histvault.storage.stores import Store


async def delete_old_versions(store: Store, prefix: str) -> dict[str, str]:
    """Returns those that had to stay, as under Object Lock, with the cause."""
    staying = {}
    try:
        versions = await store.old_versions(prefix)
    except Refusal as refusal:
        return {prefix: f"Its old versions cannot be listed. {refusal}"}
    for version in versions:
        try:
            await store.delete_version(version)
        except Refusal as refusal:
            staying[f"{version.name} (version {version.id})"] = str(refusal)
    return staying
