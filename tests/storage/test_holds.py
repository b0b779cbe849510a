"""Legal holds."""

import aiohttp
import pytest

from histvault.storage import layout
from tests.support import (
    NOON,
    about,
    everything_written,
    listing,
    made_up_history,
    made_up_key,
    store_runs,
)

KEYS = [made_up_key(number) for number in range(4)]


async def add(site, key, kind):
    async with site.repo() as repo:
        await store_runs(repo, {key: made_up_history(key, NOON, kind)})


@pytest.fixture
async def held(site):
    """The first of two runs is held."""
    await add(site, KEYS[0], "Disputed")
    await add(site, KEYS[1], "Other")
    await site.run(
        "hold",
        "add",
        "case-7",
        "-n",
        "shop",
        "-q",
        "WorkflowType STARTS_WITH 'Disp'",
        "--reason",
        "Subpoena",
    )
    return site


async def test_a_hold_keeps_present_and_later_runs_through_a_copy_and_a_rebuild(held):
    await add(held, KEYS[2], "Disputed")
    await held.run("copy", "--to", held.folder / "copy")
    restored = held.beside("restored", HISTVAULT_STORE=str(held.folder / "copy"))
    await restored.run("rebuild")
    assert [
        (each["name"], each["runs"], each["reason"]) for each in await restored.json("hold", "list")
    ] == [("case-7", 2, "Subpoena")]
    assert (
        "'case-7' keeps 2"
        in (
            await restored.run(
                "erase", "-n", "shop", "-q", "ExecutionStatus = 'Completed'", "--yes", code=1
            )
        ).err
    )
    held.configure('[[rules]]\nkeep = "1d"')
    assert "'case-7' keeps 2" in (await held.run("expire", "--yes", "--accept-rules")).err
    for site in (held, restored):
        assert (await site.histories()).keys() == {KEYS[0], KEYS[2]}


async def test_a_hold_shows_on_its_runs_and_its_terms_go_with_its_release(held):
    assert [(await held.json("describe", *about(key))).get("holds") for key in KEYS[:2]] == [
        ["case-7"],
        None,
    ]
    async with (
        held.serving() as server,
        aiohttp.request("GET", f"{server.http}/run?namespace=shop&workflowId=made-up-0") as reply,
    ):
        assert "case-7" in await reply.text()
    await held.run(*(copy := ("copy", "--to", held.folder / "copy")))
    assert "Did you mean 'case-7'" in (await held.run("hold", "release", "case-8", code=1)).err
    await held.run("hold", "release", "case-7")
    await held.run(*copy)
    assert b"STARTS_WITH" not in await everything_written(held, copy[-1])
    await held.run("erase", *about(KEYS[0]), "--yes")


async def test_a_hold_that_cannot_be_read_stops_deletions_until_it_is_mended(held):
    await held.run("copy", "--to", held.folder / "copy")
    store = await held.store()
    ((name, _),) = await listing(store, layout.HOLDS)
    await store.put(name, (await store.get(name)).replace(b"Disp", b"None"))
    assert "cannot be evaluated" in (await held.run("erase", *about(KEYS[1]), "--yes", code=1)).err
    await held.run("verify", code=1)
    await held.run("verify", "--repair")
    await held.run("erase", *about(KEYS[1]), "--yes")


async def test_mistakes_place_no_hold(embedded):
    await add(embedded, KEYS[0], "Disputed")
    place = "hold", "add", "case", "--reason=x"
    for arguments, message in (
        (place, "--query or --workflow-id"),
        ((*place, "-q", "Nonesuch = 1"), "no field"),
        ((*place, "-w", "x", "-n", "shpo"), "no namespace 'shpo'"),
        (("hold", "add", "../x", "-w", "x", "--reason=x"), "A hold's name"),
    ):
        assert message in (await embedded.run(*arguments, code=2)).err
    assert await embedded.json("hold", "list") == []
    await embedded.run(*place, "-w", "x")
    assert "already" in (await embedded.run(*place, "-w", "y", code=2)).err
