"""The notes in the catalog: how far scans have come, and how the last verification went."""

from datetime import datetime

import msgspec

from histvault.model import Json
from histvault.storage.catalogs import Catalog
from histvault.times import EPOCH


class Checkpoint(Json):
    # Every run that Temporal listed as closed before this has been handed on.
    scanned_until: datetime = EPOCH
    # ... and has a record. With Kafka in between, this lags behind.
    settled_until: datetime = EPOCH
    # Where reconciliation goes on, among closed runs and among those listed as running.
    reconciled_until: datetime = EPOCH
    running_token: bytes = b""
    retention_seconds: float | None = None


async def load_checkpoint(catalog: Catalog, namespace: str) -> Checkpoint:
    return msgspec.json.decode(await catalog.note(f"scan/{namespace}") or b"{}", type=Checkpoint)


async def save_checkpoint(catalog: Catalog, namespace: str, checkpoint: Checkpoint) -> None:
    await catalog.set_note(f"scan/{namespace}", msgspec.json.encode(checkpoint))


async def scanned_namespaces(catalog: Catalog) -> list[str]:
    return msgspec.json.decode(await catalog.note("namespaces") or b"[]", type=list[str])


async def add_scanned_namespaces(catalog: Catalog, names: list[str]) -> None:
    known = await scanned_namespaces(catalog)
    if not set(names) <= set(known):
        await catalog.set_note("namespaces", msgspec.json.encode(sorted({*known, *names})))


class LastVerification(Json):
    time: datetime
    problems: int


async def save_verification(catalog: Catalog, result: LastVerification) -> None:
    await catalog.set_note("verification", msgspec.json.encode(result))


async def load_verification(catalog: Catalog) -> LastVerification | None:
    note = await catalog.note("verification")
    return msgspec.json.decode(note, type=LastVerification) if note else None
