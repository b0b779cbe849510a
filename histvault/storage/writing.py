"""What must hold, and be recorded, before a process writes to an archive's stores."""

import msgspec

from histvault.errors import BadInput, Refusal
from histvault.filters.fields import STORE_ID
from histvault.filters.tree import is_in
from histvault.model.rules import Policy
from histvault.runtime.logs import log
from histvault.storage import layout
from histvault.storage.ledger.chain import sizes_in
from histvault.storage.ledger.entry import Change, Removal
from histvault.storage.ledger.summary import Summary, with_rules
from histvault.storage.marker import (
    Marker,
    create_marker,
    read_marker,
    require_put_if_absent,
    write_marker,
)
from histvault.storage.places import remember_places, require_known_places
from histvault.storage.repository import Repository
from histvault.storage.upkeep.catching_up import catch_up
from histvault.storage.upkeep.joining import first_summary, join_stores
from histvault.storage.upkeep.sealing import seal_new_packs


async def prepare_to_write(repo: Repository, *, adds_runs: bool = False) -> None:
    """It makes the ledger of an archive that has none.

    Only a process that adds runs starts new stores and changes the archive's rules.
    """
    await require_known_places(repo)
    if adds_runs:
        rules = with_rules(repo.summary, repo.settings).rules
        Policy(rules).require_stores(repo.stores, "The archive's rule")
        for name in repo.stores:
            await _mark(repo, name)
    await repo.catalog.upgrade()
    await repo.read_identity()
    if repo.identity.phase == "new":
        await repo.set_identity(phase="ready")
    kept = [field for field in repo.identity.fields if field in repo.settings.fields]
    if adds_runs and kept != repo.identity.fields:
        log.warning("these settings lack some [[fields]], which then need `histvault rebuild`")
        await repo.set_identity(fields=kept)
    if repo.is_copy:
        await _end_copying(repo)
    await claim_ledger(repo)
    if adds_runs and await repo.change_summary(
        "rules set", lambda summary: with_rules(summary, repo.settings)
    ):
        log.info(
            "recorded the rules for every process of this archive", rules=len(repo.summary.rules)
        )
    if repo.identity.phase == "ready":
        await join_stores(repo)
    await remember_places(repo)


async def _mark(repo: Repository, name: str) -> None:
    """Processes that start at once must agree on a new store's id, so that is its first name."""
    store = repo.stores[name]
    if store.id:
        return
    if any(other.id == name for other in repo.stores_in_use):
        raise BadInput(f"Another store of this archive was first named {name!r}. Pick a new name.")
    holding = {seal.store for seal in (await repo.ledger.inventory()).packs.values()}
    is_in_use = name in holding or await repo.catalog.count(is_in(STORE_ID, name))
    if not (marker := await read_marker(store)):
        if is_in_use:
            raise BadInput(
                f"The runs of the store {name!r} are not in {store.location}. Is its disk mounted?"
            )
        # It may be one of those under a new name, with its disk missing.
        for store_id in sorted(holding):
            repo.store_with_id(store_id)
        marker = await create_marker(store, Marker(repo.archive_id, name))
    repo.take_in(store, marker)


async def claim_ledger(repo: Repository) -> None:
    """Start the ledger if there is none, and move its home if that store has been dropped."""
    ledger, main, home = repo.ledger, repo.stores["default"], repo.summary.home
    if ledger.exists and repo.has_store(home):
        repo.is_writable = True
        return
    if ledger.exists and (
        home in await repo.needed_stores() or await repo.catalog.count(is_in(STORE_ID, home))
    ):
        repo.store_with_id(home)
    await require_put_if_absent(main)
    first = None if ledger.exists else await first_summary(repo)

    def claimed(summary: Summary) -> Summary:
        if first and not ledger.exists:
            ids = {"archive_id": repo.archive_id, "catalog_id": repo.identity.catalog_id}
            return first.having(**ids, home=main.id)
        if repo.has_store(summary.home):
            return summary
        return summary.having(home=main.id, stores=summary.stores | {summary.home: "retired"})

    if ledger.exists and ledger.store is not main:
        await ledger.mirror([main])
        await ledger.start_at(main, ledger.head)
    repo.is_writable = True
    await repo.change_summary("ledger started" if first else "store retired", claimed)
    if first:
        await repo.require_own_ledger()


async def _end_copying(repo: Repository) -> None:
    """The first write makes a copy an archive of its own, with one store."""
    ledger, main = repo.ledger, repo.stores["default"]
    await require_put_if_absent(main)
    for number in await sizes_in(main):
        if number > ledger.head.number:
            await main.delete(layout.entry_name(number))

    async def plan() -> Change:
        inventory = await ledger.inventory()
        summary = repo.summary.having(
            catalog_id=repo.identity.catalog_id,
            home=main.id,
            stores=dict.fromkeys(repo.summary.stores, "retired") | {main.id: "joined"},
            damage=(),
        )
        seals = [msgspec.structs.replace(seal, store=main.id) for seal in inventory.packs.values()]
        leftovers = [Removal(main.id, name, "merged") for name in inventory.leftovers]
        return Change(action="copy taken over", summary=summary, added=seals, removed=leftovers)

    ledger.is_frozen = False
    await ledger.append(plan)
    await write_marker(main, Marker(repo.archive_id, main.id, has_ledger=True))
    await catch_up(repo)
    log.warning("this copy is now an archive of its own, and `histvault copy` will refuse it")


async def seal_if_allowed(repo: Repository) -> None:
    """For a command that only reads the ledger, and wants it to be as complete as it can be."""
    try:
        if not repo.is_copy:
            await prepare_to_write(repo)
            await seal_new_packs(repo)
    except Refusal:
        repo.is_writable = False
        if not repo.ledger.exists:
            raise
