"""The state machine: what processes may do in which order, and what must hold throughout."""

import asyncio
import itertools
import sys
from datetime import timedelta
from unittest import mock

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from histvault.consumers.archiver import Archiver
from histvault.model.close_event import CloseEvent
from histvault.model.record import State
from histvault.model.times import now
from histvault.retrieval.archive import Archive
from histvault.storage import copy_service, holds, layout
from histvault.storage.catalogs import sqlite_records
from histvault.storage.catalogs.sqlite_schema import version_of
from histvault.storage.packs.histories import read_history
from histvault.storage.upkeep import compaction, erasure, statements
from histvault.storage.upkeep.comparison import compare
from histvault.storage.upkeep.rebuild import rebuild
from histvault.storage.upkeep.verify import Verification
from histvault.storage.writing import seal_if_allowed
from tests.storage.ledger_checks import LedgerChecks, entries_in, erased_by, ranks_in, sealed_by
from tests.storage.simulation import MemoryTemporal, Process, World
from tests.support import NOON, edit_envelope, made_up_history, made_up_key, plan_of

KEYS = [made_up_key(number) for number in range(4)]
some_keys = st.lists(st.sampled_from(KEYS), min_size=1, unique=True)
# The moments just after the store changes are the dangerous ones, so they get a third of all stops.
UNTIL_THE_STORE_CHANGES, TO_THE_END = 1999, 2000
steps = st.one_of(st.integers(0, 80), st.just(UNTIL_THE_STORE_CHANGES), st.just(TO_THE_END))


async def compact(repo):
    await compaction.execute(repo, await compaction.plan_compaction(repo))


async def copy(repo):
    return await (await copy_service.start(repo, repo.copy_target, anew=False)).run()


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        # Pack names decide ties, so they must be the same in each replay of an example.
        names = (f"{number * 37 % 1009:04}" for number in itertools.count())
        self.naming = mock.patch.object(layout, "unique_id", lambda: next(names))
        self.naming.start()
        self.world = World(histories={key: made_up_history(key) for key in KEYS})
        self.running, self.crashed = [], []
        # By run: the highest failover version that was ever durable, and the record's rank.
        self.durable, self.ranks = {}, {}
        self.acknowledged, self.erased_records = set(), set()
        self.ledger, self.statements, self.checked = LedgerChecks(self.world.stores), [], None
        try:
            self.consume(KEYS[:1], False, TO_THE_END)
            self.attest(TO_THE_END)
            self.consume(KEYS[1:2], False, TO_THE_END)
        except AssertionError:
            # Hypothesis tears down only a machine that it got to see.
            self.teardown()
            raise

    def _start(self, work, count, purpose="write"):
        self.running.append(process := Process(self.world, work, purpose))
        self._advance(process, count)
        return process

    def _settle(self):
        while self.loop._ready:
            self.loop.call_soon(self.loop.stop)
            self.loop.run_forever()

    def _advance(self, process, count, lose_reply=False):
        self._settle()
        before = self._names()
        for _ in range(count):
            has_changed = count == UNTIL_THE_STORE_CHANGES and self._names() != before
            if process.task.done() or has_changed:
                break
            process.step(lose_reply=lose_reply)
            self._settle()
            self._check()
        if process.task.done():
            self.running.remove(process)
            process.task.result()

    def _names(self):
        return [list(objects) for objects in self.world.stores.values()]

    def _to_the_end(self, work, purpose="write"):
        return self.loop.run_until_complete(Process(self.world, work, purpose, stepped=False).task)

    @precondition(lambda self: len(self.running) < 5)
    @rule(keys=some_keys, replay=st.booleans(), count=steps)
    def consume(self, keys, replay, count):
        async def work(repo):
            archiver = Archiver(repo, MemoryTemporal(self.world), now() if replay else None)
            await archiver.archive([CloseEvent(*key, due=True) for key in keys])
            stored = await repo.catalog.get([key.digest for key in keys])
            # The offset is committed now, which is allowed only for these.
            for record, _ in stored.values():
                assert record.archival.due_at or record.state is not State.IN_PROGRESS
                if record.state is State.ARCHIVED:
                    self.acknowledged.add(record.key)
            assert len(stored) == len(keys)

        self._start(work, count)

    @precondition(lambda self: len(self.running) < 5)
    @rule(counts=st.lists(steps, min_size=1, max_size=2))
    def compact(self, counts):
        for count in counts:
            self._start(compact, count)

    @precondition(lambda self: len(self.running) < 5)
    @rule(stores=st.permutations(["default", "cold"]), count=steps)
    def migrate(self, stores, count):
        async def work(repo):
            await compaction.execute(
                repo, await compaction.plan_migration(repo, *stores, None, None)
            )

        self._start(work, count)

    @precondition(lambda self: len(self.running) < 5 and not self._is_copying())
    @rule(count=steps)
    def copy(self, count):
        self.copier = self._start(copy, count)

    def _is_copying(self):
        return getattr(self, "copier", None) in self.running

    @precondition(lambda self: len(self.running) < 5)
    @rule(count=steps)
    def attest(self, count):
        async def work(repo):
            await seal_if_allowed(repo)
            self.statements.append(await statements.attest(repo))

        self._start(work, count)

    @precondition(lambda self: len(self.running) < 5)
    @rule(key=st.sampled_from(KEYS[1:]), count=steps)
    def erase(self, key, count):
        async def work(repo):
            plan = await plan_of(repo, key)
            await erasure.erase(repo, plan, mock.Mock())

        self._start(work, count)

    @precondition(lambda self: len(self.running) < 5)
    @rule(key=st.sampled_from(KEYS[1:]), count=steps)
    def hold(self, key, count):
        terms = holds.Hold(
            name=key.workflow_id,
            query=f"WorkflowId = '{key.workflow_id}'",
            reason="",
            placed_by="",
            placed_at=NOON,
        )
        self._start(lambda repo: holds.place(repo, terms), count)

    @precondition(lambda self: len(self.running) < 3)
    @rule(key=st.sampled_from(KEYS[1:]), head_start=st.integers(0, 90))
    def race_a_hold_against_an_erasure(self, key, head_start):
        self.erase(key, head_start)
        self.hold(key, TO_THE_END)

    @precondition(lambda self: len(self.running) < 5)
    @rule(lose_catalog=st.booleans(), count=steps)
    def rebuild(self, lose_catalog, count):
        if lose_catalog:
            self.world.database, self.ranks, self.erased_records = None, {}, set()
        self._start(rebuild, count, "rebuild")

    @rule(key=st.sampled_from(KEYS))
    def retention_ends(self, key):
        if key in self.acknowledged:
            self.world.histories.pop(key, None)

    @rule(key=st.sampled_from(KEYS))
    def close_again_after_a_failover(self, key):
        if key in self.world.histories:
            self.world.histories[key] = made_up_history(key, NOON + timedelta(hours=1), version=7)

    @precondition(lambda self: self.running)
    @rule(which=st.integers(0, 5), count=steps, lose_reply=st.booleans())
    def go_on(self, which, count, lose_reply):
        self._advance(self.running[which % len(self.running)], count, lose_reply)

    @precondition(lambda self: self.running)
    @rule(count=steps)
    def all_go_on_in_turn(self, count):
        for _ in range(count):
            for process in list(self.running):
                self._advance(process, 1)

    @precondition(lambda self: self.running)
    @rule(which=st.integers(0, 5))
    def crash(self, which):
        self.crashed.append(self.running.pop(which % len(self.running)))

    def _stored(self):
        copies = {}
        for store in ("default", "cold"):
            for name, data in self.world.stores[store].items():
                for key, rank in ranks_in(name, data).items() if layout.is_pack(name) else ():
                    copies.setdefault(key, []).append(rank)
        erased = erased_by(entries_in(self.world.stores["default"]))
        return copies, {key for key in KEYS if key.digest in erased}

    def _records(self):
        if not ((database := self.world.database) and version_of(database)):
            return {}
        stored = sqlite_records.get(database, [key.digest for key in KEYS])
        return {digest: each.record for digest, each in stored.items()}

    def _check(self):
        database = self.world.database
        state = (
            [dict(each) for each in self.world.stores.values()],
            database,
            database and database.total_changes,
        )
        if self.checked == state:
            return
        self.checked = state
        self.ledger.check()
        (copies, tombstoned), records = self._stored(), self._records()
        for key in KEYS:
            best = max(copies.get(key, []), default=None)
            record = records.get(key.digest)
            if key in self.durable and key not in tombstoned:
                assert best and best.quality.ending.failover_version >= self.durable[key], (
                    "the best copy was deleted"
                )
            if best:
                self.durable[key] = best.quality.ending.failover_version
            if key in self.erased_records:
                assert record.state is State.ERASED, "an erased run came back"
            if record and record.state is State.ERASED:
                assert key in tombstoned, "a record is erased without a tombstone"
                self.erased_records.add(key)
            elif key in self.ranks:
                assert record.state is State.ARCHIVED and record.archival.rank >= self.ranks[key]
            if record and record.state is State.ARCHIVED:
                self.ranks[key] = record.archival.rank
                assert key in tombstoned or (best and best >= record.archival.rank), (
                    "a record has no copy"
                )

    def teardown(self):
        try:
            if sys.exc_info()[0] is None:
                self._check_that_the_store_alone_is_enough()
        finally:
            self.naming.stop()
            for task in asyncio.all_tasks(self.loop):
                task.cancel()
            for process in self.running + self.crashed:
                process.stepped = False
            self._settle()
            self.loop.close()

    def _check_that_the_store_alone_is_enough(self):
        _, tombstoned = self._stored()
        self.world.database, stores = None, self.world.stores

        async def read_all(repo):
            assert not (await rebuild(repo)).problems
            if not repo.is_copy:
                await compact(repo)
                assert not (await copy(repo)).problems
            assert await Verification(repo).problems() == []
            for key in (self.acknowledged | self.durable.keys()) - tombstoned:
                history = await read_history(repo, await Archive(repo).describe(*key))
                version = self.durable[key]
                assert history == made_up_history(
                    key, NOON + timedelta(hours=bool(version)), version=version
                )
            for statement in self.statements:
                compared = await compare(repo, statement)
                replaced = [each for each in compared.differences if "has been replaced" in each]
                assert compared.differences == replaced and len(replaced) <= sum(
                    map(bool, self.durable.values())
                )
                assert compared.unchanged + len(compared.removed) + len(replaced) == statement.runs

        self._to_the_end(read_all, "rebuild")
        assert not self._stored()[0].keys() & tombstoned, "an erased run is still stored"
        self.ledger.check()
        self.world = World({"default": dict(stores["copy"]), "cold": {}, "copy": {}})
        self._to_the_end(read_all, "rebuild")
        assert not self._stored()[0].keys() & tombstoned, "an erased run is still in the copy"
        self.world = World(stores)
        self._check_that_an_edit_is_never_adopted()

    def _check_that_an_edit_is_never_adopted(self):
        seal = next(iter(sealed_by(entries_in(self.world.stores["default"])).values()))
        objects = self.world.stores[seal.store]
        objects[seal.name] = edit_envelope(
            objects[seal.name], lambda envelope: envelope.update(serverVersion="0")
        )

        async def work(repo):
            assert (await rebuild(repo)).problems
            await compact(repo)
            assert seal.name in {problem.name for problem in await Verification(repo).problems()}
            assert any(seal.name in str(each.problems) for each in await Archive(repo).status())

        self._to_the_end(work, "rebuild")
