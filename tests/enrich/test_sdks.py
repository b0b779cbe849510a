"""Histories from the Go, Java and TypeScript SDKs, which tests/full/test_sdks.py made and saved."""

import json
import re
from pathlib import Path

import pytest

from histvault.retrieval.archive import Archive
from tests.importing.test_import import imported

SAVED = Path(__file__).with_name("sdks")
SDKS = ["go", "java", "typescript"]


async def check_workload(site, sdk, seen):
    """`seen` is what the SDK's own worker executed, and what its client raised."""
    records = {record.workflow_id: record for record in (await site.records())[::-1]}
    assert {record.sdk_name for record in records.values()} == {f"temporal-{sdk}"}
    async with site.repo("read") as repo:
        told = {name: await Archive(repo).explain(*run.key) for name, run in records.items()}
    for name, raised in seen["raised"].items():
        record = records[name]
        assert record.activity_count + record.activity_retries == seen["executed"].get(name, 0), (
            name
        )
        assert (record.root_cause or "") == raised, name
        assert (told[name].root_cause.message if told[name].root_cause else "") == raised, name

    retried = records["retried"]
    assert sorted((each.local, each.attempt, each.status) for each in retried.activities) == [
        (False, 3, "COMPLETED"),
        (True, 2, "COMPLETED"),
        (True, 3, "COMPLETED"),
    ]
    assert (retried.activity_types, retried.failed_activity_types) == (["Step"], [])
    assert [each.cause.type for each in told["retried"].runs[0].setbacks] == ["Busy"] * 3
    assert records["local-fails"].failed_activity_types == ["Step"]
    assert "because of activity Step, after 2 attempts" in told["local-fails"].summary
    (timed_out,) = told["times-out"].runs
    assert (timed_out.causes[-1].type, timed_out.earlier[-1].type) == (
        "StartToCloseTimeout",
        "Busy",
    )
    assert [run.key for run in told["parent"].runs] == [records["parent"].key, records["child"].key]
    assert told["parent"].root_cause.type == "Declined" and "retried" in told["parent"].notes[0]


@pytest.mark.parametrize("sdk", SDKS)
async def test_saved_histories(embedded, sdk):
    saved = SAVED / f"{sdk}.jsonl"
    # A parent names its child's namespace, so the runs need the one that they were made in.
    namespace = re.search(r'"parentWorkflowNamespace":"(.+?)"', saved.read_text())[1]
    assert await imported(embedded, saved, namespace=namespace) == ({"imported": 6}, "")
    await check_workload(embedded, sdk, json.loads((SAVED / f"{sdk}-seen.json").read_text()))
