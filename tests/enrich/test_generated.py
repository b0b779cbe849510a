"""Generated workflows, judged by their worker, the SDK's client and the live server."""

import os
import secrets
from collections import Counter
from contextlib import suppress

import pytest
from temporalio import exceptions
from temporalio.client import WorkflowContinuedAsNewError, WorkflowFailureError

from dev.samples import create_namespace
from histvault.analytics.sql import Scope, Tables
from histvault.model.runs import Status
from histvault.retrieval.archive import Archive
from tests.enrich.describing import same_description
from tests.enrich.generated import STUCK_AT_ATTEMPT, executed, run_scripts
from tests.site import Site

SEEDS = range(int(os.environ.get("GENERATED_WORKFLOWS", "24")))
CANCELLED_WHILE_BACKING_OFF = "seed-0"


@pytest.fixture(scope="module")
async def live(stack):
    client = await create_namespace(stack.temporal.address, f"generated-{secrets.token_hex(4)}", {})
    await run_scripts(client, SEEDS)
    return client


@pytest.fixture(scope="module")
async def archived(stack, live, tmp_path_factory):
    site = Site.embedded(stack, tmp_path_factory.mktemp("generated"))
    await site.archive(live.namespace)
    return site


@pytest.fixture
async def archive(archived):
    async with archived.repo("read") as repo:
        yield Archive(repo)


async def test_the_scripts_cover_what_they_are_meant_to(archived):
    records = await archived.records()
    assert {record.status for record in records} == set(Status) - {Status.TIMED_OUT}
    children = [record for record in records if record.parent_run_id]
    assert {(child.attempt, bool(child.previous_run_id)) for child in children} == {
        (1, False),
        (1, True),
        (2, True),
    }
    types = {kind for record in records for kind in record.failure_types}
    assert {"Busy", "Coupon", "Quit", "StartToCloseTimeout"} <= types


async def test_counts_are_what_the_worker_executed(archived, archive):
    query = "SELECT run_id, count(*), sum(retries)::INT FROM activities GROUP BY 1"
    tables = {
        run: counts for run, *counts in (await Tables(archive.repo).query(Scope(), query)).rows
    }
    for record in await archived.records():
        attempts = executed[record.run_id]
        if record.workflow_id == CANCELLED_WHILE_BACKING_OFF:
            # Temporal forgets those attempts at once: neither events nor Describe have them.
            attempts = Counter({**attempts, "stuck": 1})
        counts = [len(attempts), attempts.total() - len(attempts)]
        assert [record.activity_count, record.activity_retries] == counts, record.key
        assert tables.get(record.run_id, [0, 0]) == counts, record.key
        if not record.has_pending_work:
            assert Counter(each.attempt for each in record.activities) == Counter(attempts.values())


async def raised_by(client, record):
    handle = client.get_workflow_handle(record.workflow_id, run_id=record.run_id)
    try:
        with suppress(WorkflowContinuedAsNewError):
            await handle.result(follow_runs=False)
        # To a client that waits for a result, the server passes a retry off as a continuation.
        if record.status is Status.FAILED:
            ending = (await handle.fetch_history()).events[-1]
            failed = ending.workflow_execution_failed_event_attributes.failure
            raise WorkflowFailureError(cause=await client.data_converter.decode_failure(failed))
    except WorkflowFailureError as failure:
        error = failure.cause
        # Under a timeout is the failure of the attempt before.
        while error.__cause__ and not isinstance(error, exceptions.TimeoutError):
            error = error.__cause__
        return None if isinstance(error, exceptions.CancelledError) else error.message
    return None


async def test_the_root_cause_is_what_the_client_raises(archived, archive, live):
    for record in await archived.records():
        raised = await raised_by(live, record)
        assert record.root_cause == raised, record.key
        told = await archive.explain(*record.key)
        assert told.runs[0].key == record.key
        if raised:
            assert told.root_cause.message == raised, record.key
        for child in (run for run in told.runs if run.relation == "child"):
            assert (await archive.describe(*child.key)).next_run_id is None


async def test_describe_is_the_live_one(archived, archive, live):
    parts = set()
    for record in await archived.records():
        parts |= (await same_description(archive, live, record)).keys()
    assert parts >= {"pendingActivities", "pendingChildren"}


async def test_pending_work_is_explained(archive, live):
    retrying = await archive.explain(live.namespace, "seed-1")
    assert f"waiting for activity act, which was at attempt {STUCK_AT_ATTEMPT}" in retrying.summary
    assert retrying.summary.endswith("Busy: stuck failed on attempt 2")
    (cancelled,) = (await archive.explain(live.namespace, "seed-2")).runs
    assert (await archive.describe(*cancelled.key)).activities[-1].status == "UNFINISHED"
    assert "activity" in cancelled.time_ms and "activityUnknown" not in cancelled.time_ms
