"""Workflows that end in every way there is."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.common import RetryPolicy, SearchAttributeKey
from temporalio.exceptions import ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

QUEUE = "zoo"
MINUTE = timedelta(minutes=1)


@activity.defn
async def nap(seconds: float) -> None:
    await asyncio.sleep(seconds)


@activity.defn
async def flaky(attempts: int) -> None:
    if activity.info().attempt < attempts:
        raise ApplicationError("not yet", type="Busy")


@activity.defn
async def charge(secret: str) -> None:
    try:
        try:
            raise ApplicationError(f"the issuing bank said no to {secret}", type="BankRefusal")
        except ApplicationError as error:
            raise ApplicationError("gateway error", type="GatewayError") from error
    except ApplicationError as error:
        raise ApplicationError("payment failed", type="PaymentError", non_retryable=True) from error


@workflow.defn
class Echo:
    @workflow.run
    async def run(self, value=None):
        return value


@workflow.defn
class Wait:
    @workflow.run
    async def run(self) -> None:
        await workflow.wait_condition(lambda: False)


@workflow.defn
class Pay:
    @workflow.run
    async def run(self, secret: str) -> None:
        await workflow.execute_activity(
            charge, secret, activity_id="pay-1", start_to_close_timeout=MINUTE
        )


@workflow.defn
class Busy:
    @workflow.run
    async def run(self) -> None:
        await asyncio.gather(
            *(
                workflow.execute_activity(
                    nap, seconds, activity_id=name, start_to_close_timeout=MINUTE
                )
                for name, seconds in (("slow", 1.5), ("quick", 0.01))
            )
        )
        again = RetryPolicy(initial_interval=timedelta(milliseconds=10))
        await workflow.execute_activity(flaky, 3, start_to_close_timeout=MINUTE, retry_policy=again)
        await workflow.execute_local_activity(nap, 0, start_to_close_timeout=MINUTE)


@workflow.defn
class SecondTry:
    @workflow.run
    async def run(self) -> None:
        if workflow.info().attempt == 1:
            raise ApplicationError("first attempt", type="TryAgain")


@workflow.defn
class Countdown:
    @workflow.run
    async def run(self, left: int) -> None:
        if left:
            workflow.continue_as_new(left - 1)


@workflow.defn
class Parent:
    @workflow.run
    async def run(self, depth: int) -> None:
        child_id = f"{workflow.info().workflow_id}/child"
        if depth > 1:
            await workflow.execute_child_workflow(Parent.run, depth - 1, id=child_id)
        else:
            await workflow.execute_child_workflow(Pay.run, "a child", id=child_id)


@workflow.defn
class Upsert:
    @workflow.run
    async def run(self) -> None:
        workflow.upsert_search_attributes(
            [
                SearchAttributeKey.for_keyword("Tier").value_set("gold"),
                SearchAttributeKey.for_int("Count").value_set(2),
                SearchAttributeKey.for_bool("Flag").value_unset(),
            ]
        )


@activity.defn
async def produce(size: int) -> str:
    return "x" * size


@workflow.defn
class Approval:
    """Three activities, a wait for a signal with a timeout, then six more."""

    approved = False

    @workflow.signal
    def approve(self):
        self.approved = True

    @workflow.run
    async def run(self, size: int) -> None:
        for step in range(9):
            if step == 3:
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self.approved, timeout=8)
            await workflow.execute_activity(produce, size, start_to_close_timeout=MINUTE)


def worker(client):
    return Worker(
        client,
        task_queue=QUEUE,
        workflows=[Echo, Wait, Pay, Busy, SecondTry, Countdown, Parent, Upsert, Approval],
        activities=[nap, flaky, charge, produce],
        workflow_runner=UnsandboxedWorkflowRunner(),
    )
