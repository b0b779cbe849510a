"""A small shop whose workflows feed the demo, the tests and the benchmarks."""

import asyncio
import logging
import random
import uuid
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from google.protobuf.duration_pb2 import Duration
from temporalio import activity, workflow
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import (
    RetryPolicy,
    SearchAttributeKey,
    SearchAttributePair,
    TypedSearchAttributes,
)
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

MERCHANT = SearchAttributeKey.for_keyword("merchantId")
AMOUNT = SearchAttributeKey.for_float("amount")
ATTRIBUTES = {
    MERCHANT.name: IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD,
    AMOUNT.name: IndexedValueType.INDEXED_VALUE_TYPE_DOUBLE,
}
STEPS = ("Reserve", "Charge", "Ship", "Notify")


@dataclass
class Order:
    number: int
    customer: str
    merchant: str
    items: dict[str, float]
    card_declined: bool


def make_order(number: int) -> Order:
    chance = random.Random(number)
    return Order(
        number,
        customer=str(uuid.UUID(int=chance.getrandbits(128))),
        merchant=f"M{chance.randrange(20)}",
        items={
            f"sku-{chance.randrange(100_000)}": chance.randrange(100, 20_000) / 100
            for _ in range(chance.randint(1, 6))
        },
        card_declined=number % 10 == 7,
    )


def _step(name: str) -> Callable[[Order], Awaitable[dict[str, str]]]:
    @activity.defn(name=name)
    async def perform(order: Order) -> dict[str, str]:
        if name == "Charge" and order.card_declined:
            raise ApplicationError("card declined", type="CardDeclined", non_retryable=True)
        return {"step": name, "reference": str(uuid.uuid4())}

    return perform


@workflow.defn
class Checkout:
    @workflow.run
    async def run(self, order: Order) -> str:
        for step in STEPS:
            await workflow.execute_activity(
                step,
                order,
                start_to_close_timeout=timedelta(minutes=1),
                retry_policy=RetryPolicy(maximum_attempts=5),
            )
        return f"order {order.number} shipped"


async def create_namespace(
    address: str,
    name: str,
    attributes: dict[str, IndexedValueType.ValueType] = ATTRIBUTES,
    retention: timedelta = timedelta(days=30),
    **registration: Any,
) -> Client:
    client = await Client.connect(address, namespace=name, identity="sample-worker")
    period = Duration(seconds=int(retention.total_seconds()))
    await client.workflow_service.register_namespace(
        RegisterNamespaceRequest(
            namespace=name, workflow_execution_retention_period=period, **registration
        )
    )
    add = AddSearchAttributesRequest(namespace=name, search_attributes=attributes)
    query = " AND ".join(f"`{attribute}` IS NULL" for attribute in attributes)
    # Each step reaches the server's caches a moment after it returns.
    async with asyncio.timeout(60):
        while True:
            with suppress(RPCError):
                if attributes:
                    await client.operator_service.add_search_attributes(add)
                await client.count_workflows(query)
                return client
            await asyncio.sleep(0.1)


def shop_worker(client: Client) -> Worker:
    # Declined cards are meant to happen.
    logging.getLogger("temporalio.activity").setLevel(logging.ERROR)
    return Worker(
        client,
        task_queue="shop",
        workflows=[Checkout],
        activities=[_step(name) for name in STEPS],
        workflow_runner=UnsandboxedWorkflowRunner(),
    )


async def check_out(client: Client, number: int) -> tuple[str, str]:
    """Run one order to its end, and return its workflow id and run id."""
    order = make_order(number)
    merchant = SearchAttributePair(MERCHANT, order.merchant)
    amount = SearchAttributePair(AMOUNT, round(sum(order.items.values()), 2))
    handle = await client.start_workflow(
        Checkout.run,
        order,
        id=f"order-{number}",
        task_queue="shop",
        search_attributes=TypedSearchAttributes([merchant, amount]),
    )
    with suppress(WorkflowFailureError):
        await handle.result()
    return handle.id, handle.result_run_id or ""


async def run_orders(client: Client, numbers: Iterable[int]) -> list[tuple[str, str]]:
    slots = asyncio.Semaphore(24)

    async def run(number: int) -> tuple[str, str]:
        async with slots:
            return await check_out(client, number)

    async with shop_worker(client):
        return await asyncio.gather(*map(run, numbers))
