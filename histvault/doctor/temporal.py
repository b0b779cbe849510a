"""Checking Temporal: the server, and what histvault may do in each namespace."""

import re
import uuid
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from datetime import timedelta

import temporalio.api.workflowservice.v1 as service

from histvault.doctor.checks import MAX_SKEW_SECONDS, Check, Checks
from histvault.errors import HistvaultError
from histvault.model.runs import Namespace, RunKey
from histvault.model.times import EPOCH, now, show_duration
from histvault.producers.listing import END_OF_TIME, Lister
from histvault.producers.scope import chosen_namespaces
from histvault.settings import Settings
from histvault.storage.ledger.summary import Summary
from histvault.storage.namespaces import ways_forward
from histvault.temporal.client import Temporal
from histvault.temporal.connection import Connection
from histvault.temporal.rpc import WORKFLOW_SERVICE, Rpc, RunGone

_ALLOW = "Check the key or certificate, and give it the read role in the namespace."
_FIRST_WITH_WHOLE_LISTS = (1, 32)
_SHORT_RETENTION = timedelta(days=1)


async def check_temporal(
    checks: Checks,
    settings: Settings,
    connection: Callable[[], Connection],
    summary: Summary,
    *,
    lists: bool,
) -> None:
    async with AsyncExitStack() as resources:
        async with checks.of("Temporal", "connect", _ALLOW) as check:
            temporal = await resources.enter_async_context(Temporal(connection(), settings))
            await check_server(check, connection())
        if checks.has_failed("Temporal"):
            return
        names = list(map(settings.archive_name, settings.namespaces))
        if settings.all_namespaces:
            names = []
            async with checks.of("Temporal", "list namespaces") as check:
                names = await chosen_namespaces(temporal, settings)
                check.detail = f"{len(names)} found."
        elif not names:
            # A consumer takes whatever the topic brings.
            known = [] if lists else summary.live_namespaces
            names = known or [temporal.default_namespace]
        for name in dict.fromkeys(names):
            await _check_namespace(checks, temporal, name, summary, settings if lists else None)


async def check_server(check: Check, connection: Connection) -> None:
    rpc, visibility = Rpc(connection), ""
    try:
        reply = await rpc.call_once(
            f"{WORKFLOW_SERVICE}GetSystemInfo", service.GetSystemInfoRequest(), 10
        )
        version = service.GetSystemInfoResponse.FromString(reply).server_version
        # Only a role on the whole cluster may ask this.
        with suppress(HistvaultError):
            reply = await rpc.call_once(
                f"{WORKFLOW_SERVICE}GetClusterInfo", service.GetClusterInfoRequest(), 10
            )
            visibility = service.GetClusterInfoResponse.FromString(reply).visibility_store
    finally:
        await rpc.close()
    check.detail = f"{connection.address}, version {version or 'unknown'}."
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release < _FIRST_WITH_WHOLE_LISTS and ("elasticsearch" in visibility or not visibility):
        check.note(
            f"{check.detail} {'On' if visibility else 'If it runs on'} Elasticsearch or "
            "OpenSearch, it passes a partial list as whole while a shard has failed.",
            "Upgrade to 1.32, or set search.default_allow_partial_results to false there.",
        )


async def _check_namespace(
    checks: Checks, temporal: Temporal, name: str, summary: Summary, scan: Settings | None
) -> None:
    subject, namespace = f"Namespace {name}", None
    async with checks.of(subject, "id", _ALLOW) as check:
        namespace, known = await temporal.namespace(name), summary.namespace(name).id
        check.detail = namespace.id
        if known not in ("", namespace.id):
            detail = f"It is {namespace.id}, but the archive's runs are of {known}."
            check.fail(detail, f"Check the address. {ways_forward(name)}")
    if not namespace:
        return
    async with checks.of(subject, "retention") as check:
        _judge_retention(check, namespace)
    if scan:
        await _check_listing(
            checks, subject, Lister(temporal, name, system_workflows=scan.system_workflows)
        )
    # The permission is checked before the run is looked for.
    made_up = RunKey(name, f"histvault-probe-{uuid.uuid4()}", str(uuid.uuid4()))
    async with checks.of(subject, "describe runs", _ALLOW):
        with suppress(RunGone):
            await temporal.describe(made_up)
    async with checks.of(subject, "read histories", _ALLOW):
        with suppress(RunGone):
            await temporal.history(made_up)


def _judge_retention(check: Check, namespace: Namespace) -> None:
    if not namespace.retention:
        check.skip("Temporal does not tell it, so gaps cannot be noticed.")
        return
    check.detail = show_duration(namespace.retention)
    if namespace.retention < _SHORT_RETENTION:
        check.note(f"An outage of {check.detail} loses runs.", "Raise it to a day or more.")


async def _check_listing(checks: Checks, subject: str, lister: Lister) -> None:
    newest = None
    async with checks.of(subject, "list runs", _ALLOW) as check:
        page = await anext(lister.window(EPOCH, END_OF_TIME))
        newest = max(filter(None, (run.close_time for run in page)), default=None)
        closed = await lister.temporal.count_runs(lister.namespace, "ExecutionStatus != 'Running'")
        check.detail = f"{closed:,} closed."
    # Temporal does not tell its time, so only a clock that is behind it can be noticed.
    if newest and (newest - now()).total_seconds() > MAX_SKEW_SECONDS:
        async with checks.of(subject, "clock") as check:
            check.compare_clock(newest)
