"""Rules at work, and a run that kills its process."""

import os
from datetime import timedelta

import msgspec
import pytest

from dev.samples import create_namespace
from histvault.model.close_event import CloseEvent
from histvault.model.record import State
from histvault.storage.packs.indexing import UNENRICHED
from tests.support import about, quick_runs

RULES = """
[stores]
failures = "failures"

[[rules]]
workflow_type = "Checkout"
status = "Failed"
store = "failures"

[[rules]]
workflow_type = "Checkout"
delay = "7d"

[[rules]]
workflow_type = "Health*"
skip = true
"""


async def test_failed_payments_go_at_once_and_completed_ones_after_seven_days(site, shop):
    site.configure(RULES)
    assert await site.archive(shop.namespace) == {"archived": 10, "pending": 90}
    for record in await site.records():
        if record.status == "FAILED":
            assert (record.state, record.archival.store_id) == (State.ARCHIVED, "failures")
        else:
            assert record.archival.due_at == record.close_time + timedelta(days=7)
    assert (await site.json("archive", "-n", shop.namespace, "-w", "order-1"))["archived"] == 1
    site.configure('[stores]\nfailures = "failures"')
    assert (await site.archive(shop.namespace))["archived"] == 89


async def test_a_delay_never_outlasts_retention(embedded, stack):
    day = timedelta(days=1)
    client = await create_namespace(
        stack.temporal.address, f"brief-{os.urandom(4).hex()}", retention=day
    )
    await quick_runs(client, 1, workflow_type={"name": "Checkout"})
    embedded.configure(RULES)
    await embedded.archive(client.namespace)
    (record,) = await embedded.records()
    assert record.close_time < record.archival.due_at < record.close_time + day * 2 / 3


async def test_skipped_runs_are_judged_again_when_the_policy_changes(site, client):
    await quick_runs(client, 2, workflow_type={"name": "HealthCheck"})
    site.configure(RULES)
    assert (
        await site.archive(client.namespace)
        == await site.archive(client.namespace)
        == {"skipped": 2}
    )
    site.configure("")
    assert await site.archive(client.namespace) == {"archived": 2}


async def test_a_wrong_hint_does_not_get_a_run_skipped(embedded, client):
    (key,) = await quick_runs(client, 1)
    embedded.configure(RULES)
    async with embedded.archiver() as archiver:
        hints = msgspec.structs.replace(
            await archiver.temporal.describe(key), workflow_type="HealthCheck"
        )
        await archiver.archive([hints])
    assert archiver.outcomes == {"archived": 1}


POISON = """
import os
from histvault.{module} import {owner}
original = {owner}.{function}
def deadly(*arguments):
    if "run-1" in repr(arguments[:2]):
        os._exit(9)
    return original(*arguments)
{owner}.{function} = deadly
"""


async def archive_until_it_survives(site, client, **where):
    """Runs the real command, in which one function kills the process on one run."""
    (site.folder / "poison.py").write_text(POISON.format(**where))
    for crashes in range(10):
        env = {"RUN_FIRST": str(site.folder / "poison.py")}
        done = await site.run("archive", "-n", client.namespace, env=env, code=None)
        if done.returncode != 9:
            return crashes, {record.workflow_id: record for record in await site.records()}
    pytest.fail("it never stopped crashing")


async def test_a_run_whose_enrichment_kills_the_process_is_archived_without_it(embedded, client):
    keys = await quick_runs(client, 4)
    where = {"module": "storage.packs", "owner": "indexing", "function": "enrich"}
    crashes, records = await archive_until_it_survives(embedded, client, **where)
    assert crashes == 4
    assert {name: record.archival.minimal for name, record in records.items()} == {
        key.workflow_id: UNENRICHED if key.workflow_id == "run-1" else None for key in keys
    }
    await embedded.run("show", *about(keys[1]))
    await embedded.run("rebuild", env={"RUN_FIRST": str(embedded.folder / "poison.py")})


async def test_a_run_that_always_kills_the_process_fails_alone(site, client):
    await quick_runs(client, 4)
    where = {"module": "temporal.client", "owner": "Temporal", "function": "history"}
    crashes, records = await archive_until_it_survives(site, client, **where)
    poison = records.pop("run-1")
    assert (crashes, poison.state) == (
        5,
        State.FAILED,
    ) and "ended the process" in poison.archival.error
    assert [(each.state, each.archival.minimal) for each in records.values()] == [
        (State.ARCHIVED, None)
    ] * 3
    async with site.archiver() as archiver:
        await archiver.archive([CloseEvent.due_for(poison)])
    assert archiver.outcomes == {"archived": 1}
