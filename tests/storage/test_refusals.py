"""Stores that will not delete, or will not hand out what they hold."""

from datetime import timedelta

from histvault.errors import InColdStorage
from histvault.runtime.retries import FOREVER, retry_budget
from histvault.storage.inspection import verified
from histvault.storage.packs.listing import list_packs
from histvault.storage.stores.folder import FolderStore
from histvault.storage.upkeep.compaction import execute, plan_compaction
from tests.support import NOON, made_up_history, made_up_key, store_runs


async def add_packs(repo, numbers, closed=NOON):
    for key in map(made_up_key, numbers):
        await store_runs(repo, {key: made_up_history(key, closed)})


async def test_a_store_that_refuses_deletes_is_sealed_and_does_not_grow(embedded, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    async with embedded.repo() as repo:
        with monkeypatch.context() as patch, retry_budget(FOREVER):
            patch.setattr(FolderStore, "_delete", refuse)
            await add_packs(repo, range(2))
            assert (await execute(repo, await plan_compaction(repo))).undeleted
            for more in range(1, 4):
                await add_packs(repo, [10 + more])
                assert not (await execute(repo, await plan_compaction(repo))).written
                assert len(await list_packs(repo.stores_in_use)) == 3 + more
                assert len((await repo.ledger.inventory()).packs) == 1 + more
        await execute(repo, await plan_compaction(repo))
    assert (len(await embedded.packs()), len(await embedded.histories())) == (1, 5)


async def test_a_cold_pack_is_named_and_holds_nothing_up(embedded, monkeypatch):
    async with embedded.repo() as repo:
        await add_packs(repo, range(3), NOON - timedelta(days=1))
        cold, get = (await list_packs(repo.stores_in_use))[0].name, FolderStore._get

        def get_unless_cold(store, name, *part):
            if name == cold:
                raise InColdStorage("The store", "InvalidObjectState")
            return get(store, name, *part)

        monkeypatch.setattr(FolderStore, "_get", get_unless_cold)
        assert len((await execute(repo, await plan_compaction(repo))).deleted) == 2
        assert not (await plan_compaction(repo)).groups
        async with verified(repo.settings) as found:
            assert [ref.name for ref in found.checked.cold] == [cold]
            assert (found.checked.copies, found.problems) == (2, [])
