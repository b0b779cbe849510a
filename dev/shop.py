"""Gives the tutorial its runs: `python -m dev.shop` checks out 20 orders on a dev server."""

import asyncio
import os
import sys

from temporalio.service import RPCError

from dev.samples import check_out, create_namespace, shop_worker

ORDERS = 20


async def main() -> None:
    address = os.environ.get("TEMPORAL_ADDRESS", "localhost:7233")
    try:
        client = await create_namespace(address, "shop")
    except (RPCError, RuntimeError) as error:
        sys.exit(f"This needs a newly started `temporal server start-dev` at {address}. {error}")
    # One after another, so that they close in the order of their numbers.
    async with shop_worker(client):
        for number in range(1, ORDERS + 1):
            await check_out(client, number)
    print(f"{ORDERS} orders have run in the namespace 'shop'.")


if __name__ == "__main__":
    asyncio.run(main())
