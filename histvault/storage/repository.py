"""One archive's stores, ledger and catalog."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import msgspec

from histvault.errors import (
    BadInput,
    CatalogIncomplete,
    CatalogLost,
    Damaged,
    HistvaultError,
    Refusal,
)
from histvault.model.close_event import CloseEvent
from histvault.model.record import RECORD_VERSION, Record
from histvault.model.rules import Policy
from histvault.settings import Settings
from histvault.storage import layout
from histvault.storage.catalogs import Catalog
from histvault.storage.catalogs.base import Identity
from histvault.storage.ledger.entry import Change
from histvault.storage.ledger.ledger import Ledger, Plan
from histvault.storage.ledger.summary import Damage, Summary
from histvault.storage.marker import Marker
from histvault.storage.metadata import NamespaceRecorder, load_verification
from histvault.storage.stores import Store


class Repository:
    """One archive's stores, ledger and catalog. `opening` checks that they belong together."""

    def __init__(self, settings: Settings, catalog: Catalog, stores: dict[str, Store]) -> None:
        self.settings, self.catalog, self.stores = settings, catalog, stores
        self.ledger = Ledger(stores["default"], catalog)
        self.identity = Identity("", "new")
        self.namespace_recorder = NamespaceRecorder(catalog)
        # Set once every check has passed that must come before a write to a store.
        self.is_writable = False
        # What a rebuild found wrong with the ledger as it opened it.
        self.ledger_damage: list[Damage] = []
        self._policy = Policy()

    @property
    def archive_id(self) -> str:
        return self.identity.archive_id

    @property
    def summary(self) -> Summary:
        return self.ledger.summary

    @property
    def is_copy(self) -> bool:
        """Whether `histvault copy` keeps this archive. Its one store then holds every pack."""
        return self.ledger.is_frozen

    @property
    def policy(self) -> Policy:
        """The archive's rules. Until this process writes, those of its settings come first."""
        own = None if self.is_writable else self.settings.rules
        if (written := self.summary.rules if own is None else own) != self._policy.written:
            self._policy = Policy(written)
        return self._policy

    @property
    def tables_path(self) -> Path:
        """Archives with stores and catalogs of their own can still share a data folder."""
        return self.settings.data_path / "tables" / quote(self.archive_id, safe="")

    @property
    def stores_in_use(self) -> list[Store]:
        """A store that is only configured gets its id, and its bucket, when first written."""
        return [store for store in self.stores.values() if store.id]

    def take_in(self, store: Store, marker: Marker) -> None:
        """Give a store its id, if its marker is of this archive."""
        if marker.archive_id != self.archive_id:
            raise CatalogLost(
                f"The catalog {self.catalog.location} belongs to another archive than the store "
                f"{store.location}. Name the right catalog, or a new one and run `histvault "
                "rebuild`."
            )
        for other in self.stores_in_use:
            if other is not store and other.id == marker.store_id:
                raise BadInput(
                    f"{other.location} and {store.location} are one store, or copies of one."
                )
        if marker.copy and store is not self.stores["default"]:
            raise BadInput(
                f"{store.location} is a copy of the archive, and cannot be one of its stores."
            )
        store.id = marker.store_id

    async def require_own_ledger(self) -> None:
        if self.summary.archive_id != self.archive_id:
            raise Damaged(
                f"The ledger in {self.ledger.store.location} is of another archive than its "
                f"{layout.MARKER}."
            )
        # Any catalog may serve a copy. This one may have got its id only now, with the ledger.
        if not self.is_copy and self.summary.catalog_id != self.identity.catalog_id:
            await self.read_identity()
            if self.summary.catalog_id != self.identity.catalog_id:
                raise CatalogLost(
                    f"The catalog {self.catalog.location} no longer serves this archive, or never "
                    "has, so its answers could be wrong. Name the catalog that does, or run "
                    "`histvault rebuild` to make this one take over."
                )

    async def create_catalog(
        self, archive_id: str, phase: Literal["new", "rebuilding"]
    ) -> Identity:
        await self.catalog.create(Identity(archive_id, phase, RECORD_VERSION, self.settings.fields))
        if not (identity := await self.catalog.identity()):
            raise CatalogLost(f"The catalog {self.catalog.location} vanished as it was created.")
        return identity

    def has_expired(self, run: CloseEvent | Record) -> bool:
        """Whether an expiry has passed this run's time, so that it would only have to go again."""
        summary, as_of = self.summary, self.summary.expired_as_of.get(run.namespace)
        if not (as_of and run.close_time and run.workflow_type and run.status):
            return False
        keep = self.policy.rule_for(run.namespace, run.workflow_type, run.status).keep
        return (
            keep is not None
            and run.close_time < as_of - keep
            and self.policy.keeping_id == summary.accepted_rules
            and not any(hold.applies_to(run.namespace) for hold in summary.holds.values())
        )

    def store_named(self, name: str) -> Store:
        """For a rule, which another process may have changed since this one started."""
        if not ((store := self.stores.get(name)) and store.id):
            raise Refusal(
                f"The store {name!r}", "the archive's rules name it, and it is not open here"
            )
        return store

    def has_store(self, store_id: str) -> bool:
        return self.is_copy or any(store.id == store_id for store in self.stores_in_use)

    def store_with_id(self, store_id: str) -> Store:
        for store in self.stores_in_use:
            if store.id == store_id or self.is_copy:
                return store
        if (named := self.stores.get(store_id)) and not named.id:
            raise HistvaultError(
                f"The archive's store {store_id!r} is not in {named.location}. Check that setting, "
                "and that its disk is mounted."
            )
        raise HistvaultError(
            f"The archive has a store, first named {store_id!r}, that is not configured. "
            "Add it under [stores]."
        )

    async def needed_stores(self) -> set[str]:
        """The ids of the stores that hold packs, or may."""
        joined = {name for name, state in self.summary.stores.items() if state == "joined"}
        joining = {name for name, state in self.summary.stores.items() if state == "joining"}
        inventory = await self.ledger.inventory()
        ruled = {rule.store for rule in self.summary.rules} - {"default"}
        holding = {seal.store for seal in inventory.packs.values()}
        return holding | joining | (ruled & joined)

    async def known_damage(self) -> list[Damage]:
        """What has been found and not mended. A copy's ledger tells of its source's stores."""
        last = await load_verification(self.catalog)
        recorded = () if self.is_copy else self.summary.damage
        return list(dict.fromkeys((*recorded, *(last.damage if last else ()))))

    async def require_all_stores(self) -> None:
        """For work that would be wrong without a word if a store were left out."""
        for store_id in sorted(await self.needed_stores()):
            self.store_with_id(store_id)

    async def commit(self, plan: Plan) -> bool:
        """Append to the ledger in every store. Returns whether the plan had anything to say."""
        assert self.is_writable
        if not (stored := await self.ledger.append(plan)):
            return False
        await self.ledger.mirror(self.stores_in_use)
        # The records of a pack come before its entry, but a deletion reaches them after.
        if not (stored.entry.tombstones or stored.entry.expiry):
            await self.read_identity()
            if self.identity.phase == "ready" and self.identity.seen == stored.entry.previous:
                await self.set_identity(seen=stored.link)
        return True

    async def change_summary(self, action: str, change: Callable[[Summary], Summary]) -> bool:
        async def plan() -> Change | None:
            changed = change(self.summary)
            return None if changed == self.summary else Change(action=action, summary=changed)

        return await self.commit(plan)

    async def read_identity(self) -> None:
        self.identity = await self.catalog.identity() or self.identity

    async def set_identity(self, **changes: Any) -> None:
        identity = msgspec.structs.replace(self.identity, **changes)
        await self.catalog.set_identity(identity)
        self.identity = identity

    async def require_complete_catalog(self) -> None:
        # A catalog never goes back to being rebuilt.
        if self.identity.phase == "rebuilding":
            await self.read_identity()
        if self.identity.phase == "rebuilding":
            raise CatalogIncomplete(
                "The catalog is being rebuilt, so its answers would be incomplete. "
                "If the rebuild was interrupted, run `histvault rebuild` again."
            )
