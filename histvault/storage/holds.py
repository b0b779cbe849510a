"""Legal holds. The ledger orders them among deletions, and each store has their terms."""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime

import msgspec
from more_itertools import chunked

from histvault.errors import BadInput, Damaged, HistvaultError, NotFound, suggest
from histvault.filters import fields
from histvault.filters.certainty import hangs_on_a_cut_field, possibly, require_indexed
from histvault.filters.tree import Filter, Not, all_of, is_in
from histvault.model.record import State
from histvault.model.runs import Json, RunKey
from histvault.storage import layout
from histvault.storage.catalogs.base import PAGE_SIZE
from histvault.storage.ledger.summary import HoldSeal, Summary
from histvault.storage.metadata import names_in
from histvault.storage.packs.format import checksum_of
from histvault.storage.repository import Repository
from histvault.storage.stores import Store
from histvault.storage.versions import delete_old_versions

_NAME = re.compile(r"\w[\w.-]{0,99}")


class Hold(Json, kw_only=True):
    """The terms of a hold: which runs it covers, now and later, and why."""

    name: str
    # Empty for all.
    namespaces: list[str] = []
    query: str = ""
    workflow_id: str = ""
    run_id: str = ""
    # If there are any, it covers these runs alone.
    listed: frozenset[RunKey] = frozenset()
    reason: str
    placed_by: str
    placed_at: datetime
    # So that the hash, which stays in the ledger, cannot confirm a guess at the terms.
    salt: str = ""

    def may_cover(self, key: RunKey) -> bool:
        if self.listed:
            return key in self.listed
        return self.workflow_id in ("", key.workflow_id) and self.run_id in ("", key.run_id)


async def _filter_of(repo: Repository, hold: Hold) -> Filter:
    where = fields.select(hold.namespaces or None, hold.workflow_id, hold.run_id)
    if not hold.query:
        return where
    from histvault.filters.language import parse_query

    query = await parse_query(hold.query, lambda: names_in(repo.catalog, None))
    if query.order or query.group_by:
        raise BadInput("A hold's filter has no ORDER BY or GROUP BY.")
    require_indexed(query.where, repo.settings)
    return all_of(where, query.where)


async def count_covered(repo: Repository, hold: Hold) -> int:
    """The archived runs that match now. Raises BadInput for terms that cannot be applied."""
    await repo.require_complete_catalog()
    if hold.listed:
        count = 0
        for some in chunked(hold.listed, PAGE_SIZE):
            stored = await repo.catalog.get([key.digest for key in some])
            count += sum(each.record.state is State.ARCHIVED for each in stored.values())
        return count
    await repo.catalog.refresh()
    return await repo.catalog.count(
        all_of(fields.IS_ARCHIVED, possibly(await _filter_of(repo, hold)))
    )


async def place(repo: Repository, hold: Hold) -> None:
    """From its entry on, no erasure or expiry takes a run that it may cover."""
    if not _NAME.fullmatch(hold.name):
        raise BadInput(
            "A hold's name has up to 100 letters, digits, dots, hyphens and underscores."
        )
    data = msgspec.json.encode(msgspec.structs.replace(hold, salt=secrets.token_hex(16)))
    seal = HoldSeal(checksum_of(data), tuple(hold.namespaces), hold.placed_at)

    def change(summary: Summary) -> Summary:
        if summary.holds.get(hold.name, seal) != seal:
            raise BadInput(f"There is a hold named {hold.name!r} already. Choose another name.")
        return summary.having(holds=summary.holds | {hold.name: seal})

    change(repo.summary)
    for name in set(hold.namespaces) - repo.summary.namespaces.keys():
        if not await repo.catalog.count(fields.select([name])):
            raise BadInput(
                f"The archive has no namespace {name!r}.{suggest(name, repo.summary.namespaces)}"
            )
    await repo.require_all_stores()
    for store in repo.stores_in_use:
        await store.put(layout.hold_name(seal.sha256), data)
    await repo.change_summary("hold placed", change)


async def release(repo: Repository, name: str) -> dict[str, str]:
    """Returns the old versions of its terms that had to stay, with the cause."""
    seal, staying = seal_named(repo, name), dict[str, str]()
    await repo.require_all_stores()
    await repo.change_summary(
        "hold released",
        lambda summary: summary.having(holds={k: v for k, v in summary.holds.items() if v != seal}),
    )
    for store in repo.stores_in_use:
        await store.delete(terms := layout.hold_name(seal.sha256))
        staying |= await delete_old_versions(store, terms)
    return staying


def seal_named(repo: Repository, name: str) -> HoldSeal:
    if name not in repo.summary.holds:
        raise NotFound(f"There is no hold named {name!r}.{suggest(name, repo.summary.holds)}")
    return repo.summary.holds[name]


async def hold_bytes(seal: HoldSeal, stores: Iterable[Store]) -> bytes:
    name = layout.hold_name(seal.sha256)
    for store in stores:
        if checksum_of(data := await store.get_if_there(name) or b"") == seal.sha256:
            return data
    raise Damaged(f"No store has its terms, {name}, intact.")


async def read_hold(repo: Repository, seal: HoldSeal) -> Hold:
    hold = msgspec.json.decode(await hold_bytes(seal, repo.stores_in_use), type=Hold)
    return msgspec.structs.replace(hold, salt="")


class HoldCheck:
    """The holds as of now. A deletion commits only while `is_current`."""

    def __init__(self, repo: Repository) -> None:
        self._repo, self._seals = repo, repo.summary.holds
        self._terms: dict[str, tuple[Hold, Filter]] = {}

    @property
    def is_current(self) -> bool:
        return all(self._seals.get(name) == seal for name, seal in self._repo.summary.holds.items())

    async def holds_on(self, keys: Collection[RunKey]) -> Mapping[RunKey, Sequence[str]]:
        """A run is held unless its record shows that it is not."""
        held: dict[RunKey, list[str]] = {}
        for name, seal in self._seals.items():
            if within := [key for key in keys if seal.applies_to(key.namespace)]:
                hold, where = await self._terms_of(name)
                candidates = list(filter(hold.may_cover, within))
                free = await self._not_matching(where, candidates) if hold.query else ()
                for key in candidates:
                    if key not in free:
                        held.setdefault(key, []).append(name)
        return held

    async def _terms_of(self, name: str) -> tuple[Hold, Filter]:
        try:
            if name not in self._terms:
                hold = await read_hold(self._repo, self._seals[name])
                self._terms[name] = hold, await _filter_of(self._repo, hold)
        except (BadInput, Damaged) as error:
            raise UnreadableHold(
                f"The hold {name!r} cannot be evaluated, which stops every deletion in its "
                f"namespaces. {error}"
            ) from None
        return self._terms[name]

    async def _not_matching(self, where: Filter, keys: Sequence[RunKey]) -> set[RunKey]:
        free = set[RunKey]()
        for some in chunked({key.workflow_id for key in keys}, PAGE_SIZE):
            async for records in self._repo.catalog.scan(
                all_of(is_in(fields.WORKFLOW_ID, *some), Not(possibly(where)))
            ):
                free.update(
                    record.key for record in records if not hangs_on_a_cut_field(Not(where), record)
                )
        return free


class UnreadableHold(HistvaultError):
    """A hold whose terms are lost, or can no longer be applied to the records."""
