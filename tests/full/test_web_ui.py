"""Temporal's own Web UI, unmodified, against the gateway. It takes minutes to build."""

from urllib.parse import quote

import pytest
from playwright.async_api import expect

from dev.stack.servers import TemporalUI
from tests.support import screenshot


@pytest.mark.parametrize("with_upstream", [False, True])
async def test_the_stock_web_ui(embedded, zoo, stack, tmp_path, page, with_upstream):
    await embedded.archive(zoo.namespace)
    ui = TemporalUI(tmp_path)
    async with embedded.serving(
        *(["--upstream", stack.temporal.address] if with_upstream else [])
    ) as server:
        ui.backend = server.grpc
        with ui.running():
            base = f"{ui.url}/namespaces/{zoo.namespace}"
            query = quote('`ExecutionStatus`="Failed" AND `WorkflowType`="Pay"')
            await page.goto(f"{base}/{'archival' if with_upstream else 'workflows'}?query={query}")
            await expect(page.get_by_role("link", name="parent/child/child")).to_be_visible()
            await expect(page.get_by_role("link", name="busy")).to_have_count(0)
            await page.get_by_role("link", name="failed", exact=True).first.click()
            await expect(page.get_by_text("charge").first).to_be_visible()
            await screenshot(page, f"temporal-ui-{with_upstream}")
