import os
import secrets
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings
from playwright.async_api import async_playwright, expect

from dev.processes import clean_env
from dev.samples import create_namespace, run_orders
from dev.stack import Stack
from dev.stack.servers import JAVA_OPTIONS
from dev.stack.tools import chromium
from histvault.producers import scan
from tests.site import Site
from tests.support import serving_json, wait_until_listed
from tests.zoo import decode_scrambled, make_zoo

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# In servers that live for minutes, the optimizing compiler takes more CPU than it saves.
JAVA_OPTIONS.append("-XX:TieredStopAtLevel=1")


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    """STACK_DIR=.stack uses the servers of `make up`, and leaves them running."""
    reused = os.environ.get("STACK_DIR")
    stack = Stack(Path(reused) if reused else tmp_path_factory.mktemp("stack"))
    try:
        stack.up()
        yield stack
    finally:
        if not reused:
            stack.clean()


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ, clean_env({}), clear=True):
        yield


@pytest.fixture(autouse=True)
def _no_wait_for_the_index(monkeypatch):
    """Tests wait until their runs are listed, so a scan in this process need not."""
    monkeypatch.setattr(scan, "_USUAL_INDEX_DELAY_SECONDS", 0)


@pytest.fixture
async def client(stack):
    """A client of a new, empty namespace."""
    return await create_namespace(stack.temporal.address, f"test-{secrets.token_hex(4)}")


@pytest.fixture(scope="session")
async def shop(stack):
    """A namespace with 100 closed orders, which no test may change."""
    client = await create_namespace(stack.temporal.address, f"shop-{secrets.token_hex(4)}")
    await run_orders(client, range(100))
    await wait_until_listed(client, 100)
    return client


@pytest.fixture(scope="session")
async def zoo(stack):
    """Every kind of run, in two namespaces that no test may change."""
    return await make_zoo(stack.temporal.address)


@pytest.fixture
async def embedded(stack, tmp_path):
    return Site.embedded(stack, tmp_path)


@pytest.fixture
async def cluster(stack, tmp_path):
    site = Site.cluster(stack, tmp_path)
    yield site
    await site.drop_catalog()


@pytest.fixture(params=["embedded", "cluster"])
def site(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session", params=["embedded", "cluster"])
async def zoo_site(request, stack, zoo, tmp_path_factory):
    """The zoo, archived. No test may change it."""
    site = getattr(Site, request.param)(stack, tmp_path_factory.mktemp("zoo"))
    await site.run("archive", "-n", zoo.namespace, "-n", zoo.other.namespace)
    return site


@pytest.fixture(scope="session")
async def codec_server():
    async with serving_json({"/decode": decode_scrambled}) as url:
        yield url


@pytest.fixture(scope="session")
async def zoo_server(zoo_site, codec_server):
    async with zoo_site.serving("--codec-endpoint", codec_server) as server:
        yield server


@pytest.fixture(scope="session")
async def browser():
    expect.set_options(timeout=20_000)
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=chromium(), args=quiet)


@pytest.fixture
async def page(browser):
    """`page.elsewhere` lists what it tried to load from other hosts, which is never sent."""
    context = await browser.new_context(viewport={"width": 1280, "height": 800})
    page = await context.new_page()
    page.elsewhere = []

    async def refuse(route):
        page.elsewhere.append(route.request.url)
        await route.abort()

    await context.route(lambda url: not url.startswith("http://127.0.0.1:"), refuse)
    yield page
    await context.close()
