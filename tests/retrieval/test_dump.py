import asyncio
import hashlib
import json
from datetime import timedelta

import pytest
from temporalio import workflow
from temporalio.api.history.v1 import History
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner, Worker

from histvault import Archive, Search
from histvault.errors import BadInput, NotFound
from histvault.model.runs import RunKey
from tests.made_up import history_of
from tests.support import made_up_key, store_runs, temporal_says


@workflow.defn(name="Refund")
class Deployed:
    @workflow.run
    async def run(self, amount: int) -> None:
        if amount > 1000:
            await workflow.sleep(0.001)
        for _ in range(amount % 3):
            workflow.upsert_memo({"seen": True})


@workflow.defn(name="Refund")
class Proposed:
    @workflow.run
    async def run(self, amount: int) -> None:
        if amount > 1000:
            await workflow.execute_activity("review", start_to_close_timeout=timedelta(minutes=1))
        for _ in range(amount % 3):
            workflow.upsert_memo({"seen": True})


def manifest_of(folder):
    return [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]


async def failing(folder, code):
    async def histories():
        for run in manifest_of(folder):
            yield WorkflowHistory.from_json(run["workflowId"], (folder / run["file"]).read_text())

    replayer = Replayer(workflows=[code], workflow_runner=UnsandboxedWorkflowRunner())
    results = await replayer.replay_workflows(histories(), raise_on_replay_failure=False)
    return len(results.replay_failures)


async def test_the_sample_catches_a_change_that_the_newest_runs_miss(embedded, client, tmp_path):
    async def refund(amount):
        handle = await client.start_workflow("Refund", amount, id=f"r-{amount}", task_queue="r")
        await handle.result()
        history = History(events=(await handle.fetch_history()).events)
        return RunKey(
            client.namespace, handle.id, handle.result_run_id
        ), history.SerializeToString()

    runner = UnsandboxedWorkflowRunner()
    async with Worker(client, task_queue="r", workflows=[Deployed], workflow_runner=runner):
        runs = dict([await refund(3000), *await asyncio.gather(*map(refund, range(100)))])
    newest, sample = tmp_path / "newest", tmp_path / "sample"
    async with embedded.repo() as repo:
        await store_runs(repo, runs)
        assert (await Archive(repo).dump(newest, limit=100)).files == 100
    assert "3 runs written" in (await embedded.run("dump", sample, "--one-per-path")).out
    assert sorted(run["runsOnPath"] for run in manifest_of(sample)) == [1, 34, 66]
    assert await failing(newest, Proposed) == await failing(sample, Deployed) == 0
    assert await failing(sample, Proposed) == 1


async def test_a_family_is_a_whole_case_in_temporals_own_json(zoo_site, zoo, stack, tmp_path):
    async with zoo_site.repo("read") as repo:
        middle = Search("WorkflowId = 'parent/child'", [zoo.namespace])
        await Archive(repo).dump(tmp_path, middle, family=True)
    runs = {run["workflowId"]: run for run in manifest_of(tmp_path)}
    assert sorted(runs) == ["parent", "parent/child", "parent/child/child"]
    data = (tmp_path / runs["parent"]["file"]).read_bytes()
    shown = ("workflow", "show", "-n", zoo.namespace, "-w", "parent", "-o", "json")
    assert data.decode() == await temporal_says(stack.temporal.address, *shown)
    line = f"{hashlib.sha256(data).hexdigest()}  {runs['parent']['file']}"
    assert line in (tmp_path / "SHA256SUMS").read_text().splitlines()


async def test_a_dump_that_is_empty_stale_or_short_does_not_pass(embedded, tmp_path):
    key = made_up_key(0)._replace(workflow_id="../../etc/é")
    keys, folder = [key, key._replace(namespace="other")], tmp_path / "out"
    async with embedded.repo() as repo:
        await store_runs(repo, {each: history_of(each) for each in keys})
        archive = Archive(repo)
        for runs in ("WorkflowId = 'nobody'", [key, made_up_key(1)]):
            with pytest.raises(NotFound):
                await archive.dump(folder, runs)
        assert (await archive.dump(folder)).files == len(list(folder.glob("*.json"))) == 2
        with pytest.raises(BadInput, match="not empty"):
            await archive.dump(folder)
        next((embedded.folder / "data").rglob("*.pb.zst")).unlink()
        assert len((await archive.dump(tmp_path / "short")).problems) == 1
    assert not (tmp_path / "short/manifest.jsonl").exists()
