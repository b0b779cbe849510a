"""The catalog's metadata: how far scans have come, the namespaces, and the last verification."""

import asyncio
from collections.abc import Collection
from datetime import datetime
from typing import TypeVar

import msgspec

from histvault.filters.names import Names
from histvault.filters.tree import Field
from histvault.model.runs import AttributeType, Json, Namespace
from histvault.model.times import EPOCH, is_in_the_future
from histvault.storage.catalogs import Catalog
from histvault.storage.ledger.summary import Damage

T = TypeVar("T")
# It changes with each rebuild, which may change records without moving their runs.
REBUILD = "rebuild"


class Checkpoint(Json):
    """How far the scan of one namespace has come."""

    # Every run that Temporal listed as closed before this has been handed on.
    scanned_until: datetime = EPOCH
    # ... and has a record. With Kafka in between, this lags behind.
    settled_until: datetime = EPOCH
    # How many runs were listed between those two times.
    unsettled_runs: int = 0
    # Every close time before this has been listed at least once, if only by the quick tail.
    listed_until: datetime = EPOCH
    # The latest close time that the scan has met, which is by Temporal's clock and not by ours.
    latest_close: datetime = EPOCH
    # Where reconciliation goes on, among closed runs and among those listed as running.
    reconciled_until: datetime = EPOCH
    running_token: bytes = b""

    @property
    def is_in_the_future(self) -> bool:
        return is_in_the_future(max(self.scanned_until, self.listed_until))


class KnownNamespace(Json):
    """What readers need to know of a namespace when Temporal is not there to ask."""

    id: str = ""
    retention_seconds: float | None = None
    attributes: dict[str, AttributeType] = {}


async def _load(
    catalog: Catalog, topic: str, namespaces: Collection[str], kind: type[T]
) -> dict[str, T]:
    items = await catalog.metadata_of([f"{topic}/{name}" for name in namespaces])
    return {
        name: msgspec.json.decode(item or b"{}", type=kind)
        for name, item in zip(namespaces, items, strict=True)
    }


async def load_checkpoints(catalog: Catalog, namespaces: Collection[str]) -> dict[str, Checkpoint]:
    return await _load(catalog, "scan", namespaces, Checkpoint)


async def save_checkpoint(catalog: Catalog, namespace: str, checkpoint: Checkpoint) -> None:
    await catalog.set_metadata(f"scan/{namespace}", msgspec.json.encode(checkpoint))


async def known_namespaces(catalog: Catalog) -> list[str]:
    return msgspec.json.decode(await catalog.metadata("namespaces") or b"[]", type=list[str])


async def load_namespaces(catalog: Catalog, names: Collection[str]) -> dict[str, KnownNamespace]:
    return await _load(catalog, "namespace", names, KnownNamespace)


class NamespaceRecorder:
    """The writer of Temporal's descriptions of namespaces, when they say anything new."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._recorded: dict[str, Namespace] = {}
        self._listing = asyncio.Lock()

    def has_recorded(self, namespace: Namespace) -> bool:
        return self._recorded.get(namespace.name) is namespace

    async def record(self, namespace: Namespace) -> None:
        name, retention = namespace.name, namespace.retention
        attributes = {each.name: each.type for each in namespace.attributes.values()}
        known = KnownNamespace(
            namespace.id, retention.total_seconds() if retention else None, attributes
        )
        if known != (await load_namespaces(self._catalog, [name]))[name]:
            await self._catalog.set_metadata(f"namespace/{name}", msgspec.json.encode(known))
        # Another process may overwrite this at the same moment; the next description mends that.
        async with self._listing:
            if name not in (names := await known_namespaces(self._catalog)):
                await self._catalog.set_metadata(
                    "namespaces", msgspec.json.encode(sorted([*names, name]))
                )
        self._recorded[name] = namespace


class LastVerification(Json):
    """The result of the latest `histvault verify`."""

    time: datetime
    problems: int
    # What it found and could not record in the ledger.
    damage: list[Damage] = []


async def save_verification(catalog: Catalog, result: LastVerification) -> None:
    await catalog.set_metadata("verification", msgspec.json.encode(result))


async def load_verification(catalog: Catalog) -> LastVerification | None:
    item = await catalog.metadata("verification")
    return msgspec.json.decode(item, type=LastVerification) if item else None


async def known_copies(catalog: Catalog) -> list[str]:
    """The locations to which `histvault copy` has written."""
    return msgspec.json.decode(await catalog.metadata("copies") or b"[]", type=list[str])


async def remember_copy(catalog: Catalog, location: str) -> None:
    if location not in (known := await known_copies(catalog)):
        await catalog.set_metadata("copies", msgspec.json.encode([*known, location]))


async def names_in(catalog: Catalog, namespaces: Collection[str] | None) -> Names:
    """The search attributes that records have, and those that scanned namespaces declare."""
    fields = await catalog.attributes(namespaces)
    scanned = await known_namespaces(catalog) if namespaces is None else namespaces
    for known in (await load_namespaces(catalog, scanned)).values():
        fields += [Field(name, kind, True) for name, kind in known.attributes.items()]
    return Names(fields)
