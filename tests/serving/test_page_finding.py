"""Finding and reading runs on the web page, over an archive with every awkward size."""

import re
from datetime import timedelta
from urllib.parse import urlencode

import httpx
import pytest
from mcp import Client
from playwright.async_api import expect

from histvault.model.record import Archival, Record, State
from histvault.serving.web.charts import chart_of
from tests.made_up import history_of, payload, payloads, signal
from tests.serving.test_http_and_mcp import ask
from tests.site import Site
from tests.support import NOON, made_up_key, screenshot, serving, store_runs

LONG = made_up_key(1000)._replace(workflow_id="payments/eu/checkout/order-90444")
CAUSE = "card declined by the issuing bank, whose limit for one day of purchases has been reached"
ORDER = {"customer": "José", "lines": [{"sku": f"sku-{n}", "price": 1.5} for n in range(90)]}
PARENT, BIG, SEALED = (
    made_up_key(2000 + n)._replace(workflow_id=name)
    for n, name in enumerate(("parent", "big", "sealed"))
)
TOKEN = "t" * 5000


def order(number):
    return made_up_key(number)._replace(workflow_id=f"order-{number}")


def children():
    for number in range(120):
        first = 2 + 3 * number
        run = dict(zip(("workflow_id", "run_id"), order(number)[1:], strict=True))
        named = {"workflow_type": {"name": "Order"}}
        linked = {**named, "workflow_execution": run, "initiated_event_id": first}
        yield (
            "START_CHILD_WORKFLOW_EXECUTION_INITIATED",
            {**named, "workflow_id": run["workflow_id"]},
        )
        yield "CHILD_WORKFLOW_EXECUTION_STARTED", linked
        yield f"CHILD_WORKFLOW_EXECUTION_{'FAILED' if number == 117 else 'COMPLETED'}", linked


def histories():
    made = {}
    for number in range(530):
        merchant = {"indexed_fields": {"merchantId": payload(f"M{number % 20}")}}
        made[order(number)] = history_of(
            order(number),
            closed=NOON - timedelta(days=10 * (number // 500) * (number % 3), seconds=number),
            failure=CAUSE if number % 100 == 17 else None,
            search_attributes=merchant,
            workflow_type={"name": "Order" if number < 100 else "Bulk"},
        )
    local = {
        "marker_name": "core_local_activity",
        "details": {"data": payloads({"activity_type": "lookup"})},
    }
    secret = payloads(payload(b"???", b"binary/encrypted"))
    return made | {
        LONG: history_of(
            LONG,
            input=payloads(ORDER),
            result=payloads("shipped"),
            memo={"fields": {"note": payload("rush")}},
        ),
        PARENT: history_of(PARENT, *children()),
        BIG: history_of(
            BIG,
            *[signal("tick")] * 448,
            ("MARKER_RECORDED", local),
            input=payloads("x" * 20_000 + "END"),
        ),
        SEALED: history_of(SEALED, input=secret, continued_execution_run_id=order(1).run_id),
    }


@pytest.fixture(scope="module", params=["embedded", "cluster"])
async def address(request, stack, tmp_path_factory):
    """Gives the address of a page, on a server whose codec server is broken."""
    site = getattr(Site, request.param)(stack, tmp_path_factory.mktemp("page"))
    unarchived = {}
    for number in range(26):
        key, is_lost = made_up_key(3000 + number), number < 3
        state = State.RETRY_EXHAUSTED if is_lost else State.FAILED
        archival = Archival(state, error="no luck", lost=is_lost, due_at=None if is_lost else NOON)
        closed = NOON + timedelta(seconds=number)
        unarchived[key.digest] = Record(**key._asdict(), close_time=closed, archival=archival)
    async with site.repo() as repo:
        await repo.catalog.update(unarchived, lambda digest, _: unarchived[digest])
        other = made_up_key(0, "other")
        await store_runs(repo, histories() | {other: history_of(other)})

    async def broken(_):
        raise RuntimeError

    async with serving(broken) as codec, site.serving("--codec-endpoint", codec) as server:
        yield lambda path, **given: f"{server.http}{path}?{urlencode(given, doseq=True)}"
    await site.drop_catalog()


def run_page(address, key, **more):
    return address("/run", namespace=key.namespace, workflowId=key.workflow_id, **more)


def rows(page, label="Runs"):
    return page.get_by_role("region", name=label, exact=True).locator("tbody tr")


async def test_one_box_takes_ids_values_errors_and_filters(address, page):
    for typed, count, shown in (
        ("90444", 1, LONG.workflow_id),
        (f"{LONG.workflow_id} ", 1, LONG.workflow_id),
        (order(7).run_id.upper(), 1, "order-7"),
        ("M7", 27, "order-7"),
        ("Card declined", 6, CAUSE),
        ("made-up-3001", 1, "LOST"),
        ("WorkflowId = 'made-up-3009'", 1, "FAILED"),
        ("Lost = true", 3, "LOST"),
        ("order-7", 11, "order-79"),
    ):
        await page.goto(address("/search", query=typed))
        assert await rows(page).count() == count, typed
        assert shown in await page.locator("main").inner_text()
    await expect(rows(page, "With just this id")).to_have_count(1)
    await screenshot(page, "words")
    for typed, shown in (("#1042", "No run matches"), ("WorkflowType = Order", "in quotes")):
        await page.goto(address("/search", query=typed))
        await expect(page.locator("main")).to_contain_text(shown)
    await page.get_by_label("or a filter").fill("josé")
    await page.get_by_role("button", name="Search inside payloads").click()
    await expect(page.locator("mark")).to_have_text("José")
    await expect(page.get_by_role("status")).to_contain_text("1 run has encoded payloads")
    await screenshot(page, "grep")
    await page.get_by_role("link", name="1 WorkflowExecutionStarted").click()
    await expect(page.locator("#event-1 pre")).to_be_visible()


async def test_chips_narrow_what_is_typed_and_switch_off(address, page):
    typed = "WorkflowType = 'Order' AND WorkflowId != 'sold by us' ORDER BY CloseTime"
    await page.goto(address("/search"))
    await page.get_by_label("or a filter").fill(typed)
    for chip, total in (
        ("Failed", "1 run"),
        ("Timed out", "1 run"),
        ("Failed", "No run"),
        ("Timed out", "of 100 runs"),
    ):
        button = page.get_by_role("button", name=chip, exact=True)
        was = await button.get_attribute("aria-pressed")
        await button.click()
        await expect(button).not_to_have_attribute("aria-pressed", was)
        await expect(page.get_by_label("or a filter")).to_have_value(typed)
        await expect(page.locator("main")).to_contain_text(total)
    await page.get_by_role("link", name="Next page").first.click()
    await expect(page.locator("main")).to_contain_text("51 to 100 of 100 runs")
    await expect(page.get_by_role("link", name="Next page")).to_have_count(0)
    await page.get_by_role("link", name="Previous page").first.click()
    await expect(page.locator("main")).to_contain_text("1 to 50 of 100 runs")
    await page.get_by_label("or a filter").fill("")
    await page.get_by_text("Fields", exact=True).click()
    await page.get_by_role("button", name="Lost Bool").click()
    await expect(rows(page)).to_have_count(3)


async def test_periods_namespaces_groups_and_reports(address, page):
    day = {"since": "2026-02-19", "until": "2026-02-19"}
    for path in ("/search", "/reports"):
        await page.goto(address(path, **day))
        await expect(page.locator("main")).to_contain_text(
            "from 2026-02-19 00:00:00 until 2026-02-20"
        )
        for wrong, cause in (
            ({"since": "yesterday"}, "not a time"),
            ({"namespace": "shoq"}, "'shop'"),
        ):
            await page.goto(address(path, **wrong))
            await expect(page.get_by_role("alert")).to_contain_text(cause)
            ((name, value),) = wrong.items()
            await expect(page.locator(f"[name={name}]")).to_have_value(value)
    await page.goto(address("/reports", namespace=["shop", "other"], **day))
    await page.get_by_role("button", name="cost").click()
    await expect(page.get_by_label("USD per million actions")).to_have_value("50")
    await expect(page.locator("select")).to_have_values(["other", "shop"])
    await page.get_by_role("link", name="Bulk").click()
    await expect(rows(page)).to_have_count(10)
    await page.goto(address("/reports", name="failures"))
    await screenshot(page, "failures")
    await page.get_by_role("link", name="order-17").click()
    await expect(page.get_by_label("Explanation")).to_contain_text(CAUSE)
    await page.goto(address("/search", query="WorkflowId STARTS_WITH 'order' GROUP BY WorkflowId"))
    await expect(page.locator("th")).to_have_text(["WorkflowId", "Runs"])
    await page.get_by_role("link", name="Next page").first.click()
    await expect(page.locator("main")).to_contain_text("501 to 530 of 530 groups")


def test_a_chart_falls_to_zero_between_failures():
    days = {NOON.date() + timedelta(days=n): 1 for n in (0, 10, 20)}
    assert [mark.value for mark in chart_of({"a": days}).series["a"]] == [1, 0, 0, 1, 0, 0, 1]
    assert len(chart_of({"a": days}, gaps_are_zero=False).series["a"]) == 3


async def test_each_figure_of_the_overview_leads_to_its_runs(address, page):
    await page.goto(address("/"))
    await screenshot(page, "trouble")
    await expect(rows(page, "Runs in trouble").first).to_contain_text("LOST")
    await expect(page.locator("main")).to_contain_text("These are 20 of 26")
    figures = page.locator("main a").filter(has_text=re.compile(r"^\d+$"))
    links = {
        await each.get_attribute("href"): await each.inner_text() for each in await figures.all()
    }
    assert {"3", "23", "26", "534", "535"} <= set(links.values())
    for path, count in links.items():
        await page.goto(address("").rstrip("?") + path)
        await expect(page.get_by_label("Pages").first).to_contain_text(
            re.compile(rf"\b{count} run")
        )


async def test_a_run_shows_its_payloads_children_and_any_event(address, page):
    await page.goto(run_page(address, LONG))
    for label, shown in (("Input", '"sku": "sku-89"'), ("Result", "shipped"), ("Memo", "rush")):
        await expect(page.get_by_label(label, exact=True)).to_contain_text(shown)
    await screenshot(page, "payloads")
    await page.goto(run_page(address, PARENT))
    await expect(rows(page, "Children").first).to_contain_text(re.compile(r"Failed\s+order-117"))
    await expect(page.locator("main")).to_contain_text("These are 100 of 120")
    await screenshot(page, "children")
    await page.goto(run_page(address, BIG))
    await page.get_by_role("spinbutton").last.fill("450")
    await page.keyboard.press("Enter")
    await expect(page.locator("#event-450[open] summary")).to_contain_text("local activity lookup")
    await screenshot(page, "event")
    await page.get_by_label("Input", exact=True).get_by_role("link", name="Show all").click()
    await expect(page.locator("pre")).to_contain_text("xEND")


async def test_the_run_stays_when_the_codec_server_fails(address, page):
    await page.goto(run_page(address, SEALED))
    await page.get_by_role("link", name="Decode payloads").click()
    await expect(page.get_by_role("alert")).to_contain_text("codec server")
    await expect(page.get_by_label("Input", exact=True)).to_contain_text("binary/encrypted")
    for name in ("Previous run", "Download JSON", "All runs of this id"):
        await expect(page.get_by_role("link", name=name)).to_have_attribute(
            "href", re.compile("decode=True")
        )


async def test_the_api_and_mcp_search_read_and_tell_what_they_leave_out(address):
    run = {"namespace": "shop", "workflowId": LONG.workflow_id}
    async with httpx.AsyncClient(timeout=60) as http:

        async def get(path, **given):
            return (await http.get(address(f"/api/v1{path}", **given))).json()

        first = await get("/grep", text="declined", limit=4)
        rest = await get("/grep", text="declined", cursor=first["nextCursor"])
        assert (len(first["hits"] + rest["hits"]), rest["nextCursor"]) == (6, None)
        assert (await get("/run/payloads", **run))["input"] == [ORDER]
        assert [step["kind"] for step in await get("/run/steps", **run)] == ["workflow"]
        cut = await http.get(address("/api/v1/reports/workflow-types", limit=1))
        assert (len(cut.json()), cut.headers["Histvault-Rows-Left"]) == (1, "2")
        assert (await get("/reports/workflow-types", limit=1, format="object"))["notes"]
    async with Client(address("/mcp").rstrip("?")) as mcp:
        (hit,) = (await ask(mcp, "grep", text="JOSÉ", ignoreCase=True))["hits"]
        named = {name: hit[name] for name in ("namespace", "workflowId", "runId")}
        assert (await ask(mcp, "payloads", **named))["result"] == ['"shipped"']
        assert "from_event" in (await ask(mcp, "steps", namespace="shop", workflow_id="big"))["cut"]
        assert (await ask(mcp, "report", name="workflow-types", limit=1))["rowsLeft"] == 2
        refused = await mcp.call_tool("count", {"filter": "WorkflowId = 'a'"})
        assert refused.is_error and "query" in refused.content[0].text


async def test_signing_in_keeps_the_address_and_grep_keeps_to_the_tokens_namespaces(embedded, page):
    embedded.configure(
        f'tokens = [{{name = "ada", token = "{TOKEN}", permissions = ["shop:read"]}}]'
    )
    async with embedded.repo() as repo:
        keys = [made_up_key(0), made_up_key(1, "other")]
        await store_runs(repo, {key: history_of(key, input=payloads("needle")) for key in keys})
    async with embedded.serving() as server:
        await page.context.add_cookies(
            [{"name": "other", "value": '{"a":"b c', "url": server.http}]
        )
        await page.goto(shared := f"{server.http}/grep?text=needle")
        await expect(page.get_by_role("alert")).to_have_count(0)
        for typed, expected in (("typo", "not known"), (TOKEN, "made-up-0")):
            await page.get_by_label("Token").fill(typed)
            await page.keyboard.press("Enter")
            await expect(page.locator("main")).to_contain_text(expected)
        assert page.url == shared and await rows(page, "Hits").count() == 1
        assert (await page.goto(f"{shared}&namespace=other")).status == 403
    audit = (embedded.folder / "data/audit.jsonl").read_text()
    assert '"action":"grep"' in audit and audit.count("needle") == 0
