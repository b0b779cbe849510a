"""One suite for every kind of store."""

import asyncio
import os
import secrets

import pytest
from aiohttp import web
from azure.storage.blob import BlobServiceClient

from dev.stack.servers import USER, Azurite
from histvault.errors import BadInput, BriefOutage, InColdStorage, NotFound, Refusal
from histvault.runtime.retries import retry_budget
from histvault.settings import Settings
from histvault.storage import layout
from histvault.storage.stores import base, open_store
from tests.support import NOON, listing, serving


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    with Azurite(tmp_path_factory.mktemp("azurite")).running() as server:
        yield server


@pytest.fixture(params=["folder", "s3", "azure"])
def location(request, tmp_path):
    name = f"test-{secrets.token_hex(4)}"
    if request.param == "s3":
        os.environ.update(request.getfixturevalue("stack").env())
        return f"s3://{name}/some/prefix/"
    if request.param == "azure":
        server = request.getfixturevalue("azurite")
        endpoint, login = f"{server.url}/{USER}", {"account_name": USER, "account_key": server.key}
        BlobServiceClient(endpoint, login).create_container(name)
        os.environ["AZURE_STORAGE_ACCOUNT_KEY"] = server.key
        return f"az://{name}/prefix?account={USER}&endpoint={endpoint}"
    return str(tmp_path / "new" / "store")


@pytest.fixture
async def store(location):
    store = open_store(location, Settings())
    await asyncio.gather(store.create(), store.create())
    return store


async def test_objects_and_ranges_read_back(store):
    await store.put("a/b", b"0123456789")
    assert await store.get("a/b") == b"0123456789"
    assert await store.get("a/b", 2, 3) == b"234"
    assert await store.get("a/b", 7) == await store.get("a/b", 7, 100) == b"789"
    assert await store.get("a/b", 50, 5) == b""


async def test_listing_is_by_prefix_and_name(store):
    odd = layout.new_pack_name(layout.Day("a b/é+%2F", NOON.date()))
    for name in ("tombstones/2", "tombstones/1", odd, "tomb"):
        await store.put(name, b"abc")
    assert await listing(store, "tombstones/") == [("tombstones/1", 3), ("tombstones/2", 3)]
    assert (
        await listing(store, layout.PACKS)
        == await listing(store, layout.day_prefix_of(odd))
        == [(odd, 3)]
    )
    assert await store.get(odd) == b"abc"
    assert await listing(store, "nothing/here/") == []


async def test_deleting_is_idempotent(store):
    await store.put("a/b", b"x")
    await store.delete("a/b")
    await store.delete("a/b")
    with pytest.raises(NotFound):
        await store.get("a/b")
    with pytest.raises(NotFound):
        await store.get("a/b", 1, 1)


async def test_an_archive_migrates_into_it(embedded, shop, location):
    embedded.env |= {
        name: value for name, value in os.environ.items() if name[:3] in ("AWS", "AZU")
    }
    await embedded.archive(shop.namespace)
    embedded.configure(f'[stores]\ncold = "{location}"')
    await embedded.run("migrate", "--to", "cold", "--yes")
    embedded.configure(f'store = "{location}"')
    assert (await embedded.json("verify"))["runs"] == 100
    assert not list(embedded.folder.glob("data/store/**/*.pb.zst"))


@pytest.mark.parametrize("url", ["s3://bucket", "az://container", "gs://bucket"])
def test_without_credentials_no_metadata_address_is_asked(url, tmp_path):
    os.environ["HOME"] = str(tmp_path)
    with pytest.raises(BadInput, match="HISTVAULT_CLOUD_CREDENTIALS"):
        open_store(url, Settings())


async def test_a_listing_streams_and_goes_on_after_an_outage(store, monkeypatch):
    monkeypatch.setattr(base, "PAGE_SIZE", 2)
    names = ["a-b", "a.b", "a/b", "a/c/d", "a0"]
    for name in names:
        await store.put(name, b"x")
    whole_listing, pulled = store._list, []

    def failing_once(prefix):
        for each in whole_listing(prefix):
            pulled.append(each.name)
            if len(pulled) == 4:
                raise TimeoutError("no answer")
            yield each

    monkeypatch.setattr(store, "_list", failing_once)
    with retry_budget(30):
        listed = store.list()
        assert (await anext(listed)).name == names[0] and pulled == names[:2]
        assert [name async for name, _ in listed] == names[1:]


async def test_a_refusal_is_not_waited_out(location, tmp_path):
    (tmp_path / "new").write_text("a file where the folder should be")
    os.environ["AWS_SECRET_ACCESS_KEY"] = os.environ["AZURE_STORAGE_ACCOUNT_KEY"] = "d3Jvbmc="
    with retry_budget(3600), pytest.raises(Refusal):
        await open_store(location, Settings()).put("a/b", b"x")


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        (403, "InvalidObjectState", InColdStorage),
        (403, "AccessDenied", Refusal),
        (503, "SlowDown", BriefOutage),
        (400, "ExpiredToken", BriefOutage),
    ],
)
async def test_s3s_errors_are_told_apart(status, code, kind, monkeypatch):
    monkeypatch.setattr(BriefOutage, "min_retry_seconds", 0)

    async def answer(_):
        text = f"<Error><Code>{code}</Code><Message>its own words</Message></Error>"
        return web.Response(status=status, text=text, content_type="application/xml")

    os.environ.update(AWS_ACCESS_KEY_ID="a", AWS_SECRET_ACCESS_KEY="b")
    async with serving(answer) as url:
        with pytest.raises(kind, match=f"cannot get a: {code}: its own words") as raised:
            await open_store(f"s3://bucket?endpoint={url}&region=eu-west-1", Settings()).get("a")
    assert raised.type is kind
