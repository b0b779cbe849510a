"""A running service meets a row that makes Temporal's List answer INTERNAL."""

from contextlib import ExitStack

from dev.processes import eventually
from tests.producers.test_unlisted import failing_on
from tests.support import quick_runs


async def test_a_service_goes_on_around_the_row_and_archives_it_when_it_can(site, stack, client):
    bad = {"bad-0"}

    async def archives(count):
        async def check():
            return sum(each.state == "ARCHIVED" for each in await site.records()) == count

        await eventually(check, 180, pause=1)

    site.env |= {"TEMPORAL_NAMESPACE": client.namespace, "HISTVAULT_RECONCILE_PAUSE_SECONDS": "2"}
    commands = [["produce"], ["consume"]] if site.is_cluster else [["archive", "--follow"]]
    async with failing_on(stack, lambda ids: ids & bad) as address:
        with ExitStack() as services:
            for command in commands:
                await services.enter_context(site.service(*command, "--address", address)).ready()
            await quick_runs(client, 1, "bad")
            await quick_runs(client, 3, "good")
            await archives(3)
            assert "Temporal fails to list" in str(await site.json("status", code=1))
            bad.clear()
            await archives(4)

            async def is_well():
                return not (await site.run("status", code=None)).returncode

            await eventually(is_well)
