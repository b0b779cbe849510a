"""The invariants, under any interleaving of consumers, upkeep, rebuild and copy."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from histvault.model.record import State
from histvault.storage import holds
from histvault.storage.packs import rewriting, writer
from tests.storage.machine import KEYS, TO_THE_END, UNTIL_THE_STORE_CHANGES, Machine

EXAMPLES = int(os.environ.get("EXAMPLES", 150))


def in_a_thread(work, *arguments, **options):
    """The machine drives an event loop of its own."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(work, *arguments, **options).result()


def explore(examples):
    options = settings(
        max_examples=examples,
        stateful_step_count=25,
        phases=[Phase.generate],
        report_multiple_bugs=False,
    )
    in_a_thread(run_state_machine_as_test, Machine, settings=options)


def compact_between_a_better_copy_and_its_record():
    """Spelt out, because a search finds this schedule only once in thousands of examples."""
    machine = Machine()
    try:
        machine.close_again_after_a_failover(KEYS[0])
        machine.consume(KEYS[:1], True, UNTIL_THE_STORE_CHANGES)
        machine.compact([TO_THE_END])
        machine.go_on(0, TO_THE_END, False)
        assert not machine.running and machine.ranks[KEYS[0]].quality.ending.failover_version == 7
    finally:
        machine.teardown()


def hold_at_each_step_of_an_erasure():
    for head_start in range(90):
        machine = Machine()
        try:
            machine.race_a_hold_against_an_erasure(KEYS[1], head_start)
            while machine.running:
                machine.go_on(0, TO_THE_END, False)
        finally:
            machine.teardown()


@pytest.mark.timeout(max(240, EXAMPLES))
def test_the_invariants_hold():
    explore(EXAMPLES)


def test_it_catches_a_record_written_before_its_pack(monkeypatch):
    commit, held_back = writer.commit_records, []

    async def put_later(self, pack):
        held_back.append((pack.ref.store, pack.ref.name, pack.data))

    async def commit_first(*arguments):
        packs, held_back[:] = list(held_back), []
        stored = await commit(*arguments)
        for store, name, data in packs:
            await store.put(name, data)
        return stored

    monkeypatch.setattr(writer.PackWriter, "_put", put_later)
    monkeypatch.setattr(writer, "commit_records", commit_first)
    with pytest.raises(AssertionError, match="a record has no copy"):
        explore(150)


def test_it_catches_deleting_a_copy_because_another_exists(monkeypatch):
    """The tempting rule: a copy is spare whenever its record points somewhere else."""

    def points_elsewhere(record, _, pack_name):
        return record.state is State.ARCHIVED and record.archival.storage_path != pack_name

    in_a_thread(compact_between_a_better_copy_and_its_record)
    monkeypatch.setattr(rewriting, "outranks", points_elsewhere)
    with pytest.raises(AssertionError, match="without accounting for its runs"):
        in_a_thread(compact_between_a_better_copy_and_its_record)


def test_it_catches_a_pack_deleted_before_its_entry(monkeypatch):
    plan = rewriting.Rewrite.plan

    async def delete_first(self, *arguments):
        for pack in self._spare:
            await self._repo.store_with_id(pack.seal.store).delete(pack.seal.name)
        return await plan(self, *arguments)

    monkeypatch.setattr(rewriting.Rewrite, "plan", delete_first)
    with pytest.raises(AssertionError, match="deleted before an entry removed it"):
        explore(150)


def test_it_catches_an_entry_that_leaves_out_the_new_pack(monkeypatch):
    exchange = rewriting.exchange
    monkeypatch.setattr(rewriting, "exchange", lambda *arguments: (exchange(*arguments)[0], []))
    with pytest.raises(AssertionError, match="without accounting for its runs"):
        in_a_thread(compact_between_a_better_copy_and_its_record)


def test_it_catches_an_erasure_that_overlooks_a_new_hold(monkeypatch):
    monkeypatch.setattr(holds.HoldCheck, "is_current", True)
    with pytest.raises(AssertionError, match="a held run was erased"):
        in_a_thread(hold_at_each_step_of_an_erasure)
