"""Expiry: under accepted rules only, and without a trace for each run."""

from datetime import timedelta
from unittest import mock

import pytest

from histvault.errors import Outage
from histvault.model.times import now
from histvault.storage.packs.reader import Pack
from histvault.storage.upkeep import expiry
from histvault.storage.upkeep.expiry_plan import plan_expiry
from tests.support import (
    NOON,
    everything_written,
    made_up_history,
    made_up_key,
    objects_in,
    quick_runs,
    store_runs,
)

KEYS = [made_up_key(number) for number in range(4)]
NOISE_GOES = '[[rules]]\nworkflow_type = "Noise"\nkeep = "30d"'
EXPIRE = "expire", "--yes", "--accept-rules"


@pytest.fixture
async def mixed(site):
    """One pack, in which the first two runs are past their time."""
    site.configure(NOISE_GOES)
    async with site.repo() as repo:
        await store_runs(
            repo,
            {
                key: made_up_history(key, NOON, "Noise" if key in KEYS[:2] else "Audit")
                for key in KEYS
            },
        )
    return site


async def expiring(repo):
    await expiry.accept_rules(repo, plan := await plan_expiry(repo, None), mock.Mock())
    return expiry.Expiring(repo, plan, mock.Mock())


async def test_expiry_follows_the_first_matching_rule(site):
    ages = {"Audit": 400, "Noise": 40, "Other": 400, "Young": 10}
    site.configure("""
        [[rules]]
        workflow_type = "Audit"
        [[rules]]
        workflow_type = "Noise"
        keep = "30d"
        [[rules]]
        keep = "1y"
        """)
    async with site.repo() as repo:
        for key, (kind, days) in zip(KEYS, ages.items(), strict=False):
            await store_runs(repo, {key: made_up_history(key, now() - timedelta(days=days), kind)})
    assert (await site.json(*EXPIRE))["runs"] == 2
    assert {run["workflowType"] for run in await site.json("list")} == {"Audit", "Young"}
    assert len(await site.packs()) == 2


async def test_only_rules_whose_effect_was_accepted_delete(mixed):
    mixed.configure('[[rules]]\nworkflow_type = "audit*"\nkeep = "7y"\n[[rules]]\nkeep = "30d"')
    refused = await mixed.run("expire", "--yes", code=1)
    assert "matches nothing" in refused.out and "nothing was deleted" in refused.err
    mistaken = await mixed.json("expire", "--dry-run")
    assert [(each["matches"], each["pastKeep"]) for each in mistaken["rules"]] == [
        (0, 0),
        (4, 4),
        (0, 0),
    ]
    mixed.configure(NOISE_GOES)
    await mixed.run("expire", "--yes", f"--accept-rules={mistaken['rulesId']}", code=1)
    assert await mixed.json("count") == {"count": 4}
    await mixed.run("expire", stdin=b"y\n")
    mixed.configure(NOISE_GOES + '\nsla = "1s"')
    assert (await mixed.json("expire", "--yes"))["runs"] == 0
    assert {record.key for record in await mixed.records()} == set(KEYS[2:])


async def test_a_statement_vouches_for_the_rest_of_a_day_and_the_copy_follows(mixed):
    (statement := mixed.folder / "statement.json").write_bytes((await mixed.run("attest")).stdout)
    await mixed.run(*(copy := ("copy", "--to", mixed.folder / "copy")))
    await mixed.run("sql", "SELECT 1")
    for rules, unchanged in ((NOISE_GOES, 2), ('[[rules]]\nkeep = "30d"', 0)):
        mixed.configure(rules)
        await mixed.run(*EXPIRE)
        await mixed.run(*copy)
        compared = (await mixed.json("verify", "--against", statement))["statement"]
        assert (compared["unchanged"], compared["removed"][0]["runs"]) == (unchanged, 4 - unchanged)
        written = await everything_written(mixed, copy[-1])
        assert KEYS[0].run_id.encode() not in written and KEYS[0].digest.encode() not in written


async def test_whole_days_leave_nothing_per_run_and_no_history_is_read(embedded, monkeypatch):
    embedded.configure('[[rules]]\nkeep = "30d"')
    async with embedded.repo() as repo:
        await store_runs(repo, {key: made_up_history(key) for key in map(made_up_key, range(3000))})
        monkeypatch.delattr(Pack, "histories")
        await (await expiring(repo)).run()
    assert not await embedded.records()
    assert sum(map(len, (await objects_in(await embedded.store())).values())) < 6000


async def test_an_expiry_that_stops_after_its_entry_is_finished_by_any_command(mixed, monkeypatch):
    async with mixed.repo() as repo:
        monkeypatch.setattr(
            expiry, "catch_up", mock.AsyncMock(side_effect=Outage("The process", "killed"))
        )
        with pytest.raises(Outage):
            await (await expiring(repo)).run()
    assert (await mixed.histories()).keys() == set(KEYS[2:])
    await mixed.run("compact", "--yes")
    await mixed.run("verify")
    assert len(await mixed.packs()) == 1


async def test_a_hold_that_comes_during_an_expiry_wins(mixed, monkeypatch):
    merge = expiry.Rewrite.merge

    async def merge_and_hold(*arguments):
        monkeypatch.undo()
        await merge(*arguments)
        await mixed.run("hold", "add", "late", "-w", KEYS[0].workflow_id, "--reason=x")

    async with mixed.repo() as repo:
        monkeypatch.setattr(expiry.Rewrite, "merge", merge_and_hold)
        await (await expiring(repo)).run()
    assert (await mixed.histories()).keys() == {KEYS[0], *KEYS[2:]}
    await mixed.run("verify")


async def test_an_expired_run_stays_away_until_keep_is_lengthened(embedded, client):
    (key,) = await quick_runs(client, 1)
    await quick_runs(client, 1, "noise", workflow_type={"name": "Noise"})
    embedded.configure('[[rules]]\nworkflow_type = "Noise"\nskip = true\n[[rules]]\nkeep = "1h"')
    await embedded.archive(key.namespace)
    (saved := embedded.folder / "run.json").write_bytes(
        (
            await embedded.run("show", "-n", key.namespace, "-w", key.workflow_id, "-o", "json")
        ).stdout
    )
    assert (await embedded.json(*EXPIRE, clock=timedelta(hours=2)))["runs"] == 1
    assert not await embedded.records()
    assert (await embedded.json("import", saved, "-n", key.namespace))["skipped"] == 1
    assert (await embedded.json("archive", "-n", key.namespace))["archived"] == 0
    embedded.configure('[[rules]]\nkeep = "1y"')
    assert (await embedded.json("import", saved, "-n", key.namespace))["imported"] == 1
