"""The web page in Chromium."""

import json
from pathlib import Path
from urllib.parse import urlencode

from playwright.async_api import expect
from temporalio.api.failure.v1 import Failure

from dev.scripted import fail, long_run, scripted_run
from tests.support import screenshot, wait_until_listed
from tests.zoo import AWKWARD_IDS, SECRET

HOSTILE = '"><img src=x onerror=alert(1)><script>alert(1)</script>'


def run_page(server, namespace, workflow_id):
    return f"{server.http}/run?{urlencode({'namespace': namespace, 'workflowId': workflow_id})}"


async def test_from_overview_to_a_failure_by_keyboard(zoo_server, page):
    await page.goto(zoo_server.http)
    await expect(page.get_by_role("heading", level=1)).to_contain_text("Everything is archived")
    await screenshot(page, "overview")
    for key in ("Tab", "Tab", "Tab", "Enter"):
        await page.keyboard.press(key)
    await page.get_by_label("or a filter").focus()
    await page.keyboard.type("FailureMessage CONTAINS 'to a child' AND ParentWorkflowId IS NULL\n")
    await expect(page.locator("tbody tr")).to_have_count(1)
    await page.goto(page.url)
    await page.get_by_role("link", name="parent", exact=True).press("Enter")
    await expect(page.get_by_label("Explanation")).to_contain_text(
        "the issuing bank said no to a child"
    )
    await page.get_by_role("link", name="Open parent/child/child").press("Enter")
    await expect(page.get_by_role("link", name="Parent parent/child")).to_be_visible()
    await screenshot(page, "run")
    await page.locator("#event-1 summary").press("Enter")
    await expect(page.locator("#event-1 pre")).to_contain_text("a child")
    async with page.expect_download() as download:
        await page.get_by_role("link", name="Download JSON").press("Enter")
    assert len(json.loads(Path(await (await download.value).path()).read_text())["events"]) == 11
    assert page.elsewhere == []


async def test_quick_filters_errors_decoding_and_reports(zoo_server, zoo, page):
    await page.goto(f"{zoo_server.http}/search")
    await screenshot(page, "search")
    await page.get_by_role("button", name="Timed out").click()
    await expect(page.locator("tbody tr")).to_have_count(1)
    for query, expected in (
        ("Tyer = 1", "Did you mean 'Tier'"),
        ("Count = 99", "No run matches"),
        ("GROUP BY Tier ", "different types"),
        ("GROUP BY Status", "CANCELED"),
    ):
        await page.goto(f"{zoo_server.http}/search?{urlencode({'query': query})}")
        await expect(page.locator("main")).to_contain_text(expected)
    await page.goto(run_page(zoo_server, zoo.namespace, "encrypted"))
    await page.get_by_role("link", name="Decode payloads").click()
    await expect(page.get_by_label("Explanation")).to_contain_text(SECRET)
    await expect(page.get_by_label("Input", exact=True)).to_contain_text(SECRET)
    async with page.expect_download() as download:
        await page.get_by_role("link", name="Download JSON").click()
    assert "binary/encrypted" not in Path(await (await download.value).path()).read_text()
    for name in AWKWARD_IDS:
        assert (await page.goto(run_page(zoo_server, zoo.namespace, name))).status == 200
    await page.goto(f"{zoo_server.http}/reports?name=durations")
    await expect(page.locator("svg.chart circle").first).to_be_visible()
    await screenshot(page, "reports")


async def test_hostile_text_stays_text_and_a_phone_does_not_scroll_sideways(embedded, client, page):
    await scripted_run(
        client,
        HOSTILE * 10,
        [[fail(Failure(message=HOSTILE, stack_trace=HOSTILE))]],
        workflow_type={"name": HOSTILE},
    )
    await long_run(client, "long")
    await wait_until_listed(client, 2)
    await embedded.archive(client.namespace)
    await page.set_viewport_size({"width": 375, "height": 720})
    async with embedded.serving() as server:
        search = f"{server.http}/search?{urlencode({'query': HOSTILE})}"
        hostile, missing = (
            run_page(server, client.namespace, name) for name in (HOSTILE * 10, HOSTILE)
        )
        for number, url in enumerate(
            (
                f"{server.http}/search",
                search,
                f"{server.http}/reports",
                hostile,
                f"{server.http}/grep?text=onerror",
                missing,
                server.http,
            )
        ):
            await page.goto(url)
            assert await page.locator("img, script").count() == 0
            assert url == server.http or HOSTILE[:30] in await page.locator("main").inner_text()
            assert await page.evaluate("document.documentElement.scrollWidth") <= 375, url
            await screenshot(page, f"phone-{number}")
        await page.goto(run_page(server, client.namespace, "long"))
        await page.get_by_role("link", name="The last 100").first.click()
        await expect(page.locator(".events details")).to_have_count(100)
        await expect(page.locator(".events details").last).to_contain_text(
            "WorkflowExecutionCompleted"
        )


async def test_signing_in_to_an_empty_archive_that_then_fails(embedded, page):
    token = "a-token-for-the-browser-%41-€"
    embedded.configure(
        f'tokens = [{{name = "ada", token = "{token}", permissions = ["temporal-system:read"]}}]'
    )
    async with embedded.repo():
        pass
    async with embedded.serving() as server:
        await page.goto(server.http)
        for typed, expected in (("wrong", "not known"), (f" {token} ", "Nothing is archived yet")):
            await page.get_by_label("Token").fill(typed)
            await page.keyboard.press("Enter")
            await expect(page.locator("main")).to_contain_text(expected)
        await screenshot(page, "empty")
        assert (await page.goto(f"{server.http}/mistyped")).status == 404
        await expect(page.get_by_role("alert")).to_contain_text("nothing at this address")
        assert (await page.goto(f"{server.http}/login")).url == f"{server.http}/"
        await embedded.drop_catalog()
        assert (await page.reload()).status == 503
        await expect(page.get_by_role("alert")).to_contain_text("histvault rebuild")
        await screenshot(page, "failing")
        await page.get_by_role("button", name="Sign out ada").click()
        await expect(page.get_by_label("Token")).to_be_visible()
