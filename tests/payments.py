"""A workflow that charges a card and then ships, for the tests of reading, replay and rerun."""

import asyncio
from collections import Counter
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.api.history.v1 import History
from temporalio.exceptions import ActivityError, ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from histvault.model.runs import RunKey
from tests.support import store_runs

QUEUE = "payments"


def step(name, order, **options):
    options.setdefault("start_to_close_timeout", timedelta(minutes=1))
    return workflow.execute_activity(name, order, **options)


@workflow.defn
class Payment:
    def __init__(self):
        self.told = []

    @workflow.signal
    def note(self, text):
        self.told.append(text)

    @workflow.update
    def amend(self, text):
        self.told.append(text)
        return "amended"

    @workflow.run
    async def run(self, order):
        token = str(workflow.uuid4())
        await step("charge", order)
        if order.get("extras"):
            workflow.patched("receipts")
            await workflow.execute_local_activity(
                "receipt", order, start_to_close_timeout=timedelta(minutes=1)
            )
            await asyncio.sleep(0.01)
            await workflow.execute_child_workflow(
                Payment.run, {}, id=f"{workflow.info().workflow_id}/fee"
            )
        if order.get("check"):
            await workflow.execute_local_activity(
                "ship", {"token": token}, start_to_close_timeout=timedelta(minutes=1)
            )
        if order.get("audit"):
            workflow.start_activity(
                "audit", order, task_queue="audits", schedule_to_close_timeout=timedelta(hours=1)
            )
            await step("receipt", order)
        try:
            await step("ship", {**order, "token": token})
        except ActivityError:
            if order.get("refund"):
                await step("refund", order)
            raise
        return {"told": self.told}


class Shop:
    """Its warehouse fails until `is_mended`, and can be made to wait."""

    def __init__(self, client):
        self.client, self.is_mended, self.calls, self.tokens = client, False, Counter(), []
        self.is_open, self.is_shipping = asyncio.Event(), asyncio.Event()
        self.is_open.set()

    def _activity(self, name):
        @activity.defn(name=name)
        async def perform(order):
            self.calls[name] += 1
            if name == "ship":
                self.tokens.append(order["token"])
                self.is_shipping.set()
                await self.is_open.wait()
                if not self.is_mended:
                    raise ApplicationError("warehouse down", type="Down", non_retryable=True)
            return f"{name} done"

        return perform

    def worker(self):
        return Worker(
            self.client,
            task_queue=QUEUE,
            workflows=[Payment],
            activities=[self._activity(name) for name in ("charge", "ship", "refund", "receipt")],
            workflow_runner=UnsandboxedWorkflowRunner(),
        )

    async def told_while_shipping(self, workflow_id, order, **options):
        """Starts a run that gets a signal and an update while it ships."""
        self.is_open.clear()
        self.is_shipping.clear()
        handle = await self.client.start_workflow(
            "Payment", order, id=workflow_id, task_queue=QUEUE, **options
        )
        await self.is_shipping.wait()
        await handle.signal("note", "gift")
        await handle.execute_update("amend", "red")
        self.is_open.set()
        return handle


async def store_from(repo, client, handle):
    """Archives a closed run without waiting for Temporal to list it."""
    key = RunKey(client.namespace, handle.id, handle.result_run_id or handle.run_id)
    events = client.get_workflow_handle(key.workflow_id, run_id=key.run_id).fetch_history_events(
        wait_new_event=True
    )
    await store_runs(repo, {key: History(events=[e async for e in events]).SerializeToString()})
    return key
