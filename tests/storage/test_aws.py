"""S3 and AWS's credentials where MinIO cannot stand in, on mocks of the agent, STS and S3."""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from botocore.utils import ContainerMetadataFetcher

from histvault.errors import BadInput, NotFound, Outage, Refusal
from histvault.importing.sources import list_files
from histvault.settings import Settings
from histvault.storage.catalogs import open_catalog
from histvault.storage.stores import open_store
from histvault.storage.stores.s3_rules import read_bucket_rules
from tests.support import serving

OF_THE_MACHINE = Settings(cloud_credentials=True)
KEYS = {"AccessKeyId": "pod", "SecretAccessKey": "s", "Token": "t"}
LATER = "2200-01-01T00:00:00Z"


def xml(text, status=200):
    return web.Response(status=status, text=text, content_type="application/xml")


def error(status, code):
    return xml(f"<Error><Code>{code}</Code><Message>its own words</Message></Error>", status)


def listed(*names):
    items = (f"<Contents><Key>{name}</Key><Size>1</Size></Contents>" for name in names)
    return xml(f"<ListBucketResult><Name>bucket</Name>{''.join(items)}</ListBucketResult>")


@asynccontextmanager
async def s3(answer=lambda _: web.Response(body=b"x")):
    """Gives a store's URL, and the requests that arrive."""
    requests = []

    async def handle(request):
        await request.read()
        requests.append(request)
        return answer(request)

    async with serving(handle) as url:
        yield f"s3://bucket/own?endpoint={url}&region=eu-west-1", requests


@pytest.fixture
def fixed_keys():
    os.environ.update(AWS_ACCESS_KEY_ID="a", AWS_SECRET_ACCESS_KEY="b")


@pytest.fixture
def profiles(tmp_path):
    os.environ["AWS_CONFIG_FILE"] = str(tmp_path / "config")
    return (tmp_path / "config").write_text


@pytest.fixture
async def agent(monkeypatch):
    """Pod Identity's agent. Its `answer` can be replaced."""
    monkeypatch.setattr(ContainerMetadataFetcher, "SLEEP_TIME", 0)
    monkeypatch.setattr(ContainerMetadataFetcher, "RETRY_ATTEMPTS", 1)

    async def handle(_):
        handle.asked += 1
        return await handle.answer()

    async def with_keys():
        return web.json_response(KEYS | {"Expiration": LATER})

    handle.answer, handle.asked = with_keys, 0
    async with serving(handle) as url:
        os.environ["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = url
        yield handle


async def signer(location, settings, requests):
    store = await asyncio.to_thread(open_store, location, settings)
    await store.get("a")
    return requests[-1].headers["Authorization"].partition("Credential=")[2].partition("/")[0]


async def test_the_pods_identity_is_used_only_when_allowed_and_no_profile_is_named(agent, profiles):
    profiles(
        "[profile empty]\nregion = eu-west-1\n"
        "[profile chained]\nrole_arn = arn:aws:iam::1:role/a\nsource_profile = machine\n"
        "[profile machine]\nrole_arn = arn:aws:iam::1:role/b\ncredential_source = EcsContainer"
    )
    async with s3() as (url, requests):
        os.environ["AWS_ENDPOINT_URL_STS"] = url.partition("endpoint=")[2].partition("&")[0]
        for location, settings, message in (
            (url, Settings(), "HISTVAULT_CLOUD_CREDENTIALS"),
            (f"{url}&profile=chained", Settings(), "credential_source"),
            (f"{url}&profile=other", OF_THE_MACHINE, "could not be found"),
            (f"{url}&profile=empty", OF_THE_MACHINE, "No AWS credentials of the profile"),
        ):
            with pytest.raises(BadInput, match=message):
                await signer(location, settings, requests)
        assert not (agent.asked or requests)
        assert await signer(url, OF_THE_MACHINE, requests) == "pod"


async def test_an_agent_that_refuses_or_is_silent_is_named(agent, monkeypatch):
    ended = asyncio.Event()

    async def refusing():
        return web.Response(status=403, text="no association")

    async def silent():
        await ended.wait()
        return web.Response()

    async with s3() as (url, requests):
        agent.answer = refusing
        with pytest.raises(Refusal, match=r"403.*no association"):
            await signer(url, OF_THE_MACHINE, requests)
        agent.answer = silent
        monkeypatch.setattr(ContainerMetadataFetcher, "TIMEOUT_SECONDS", 0.1)
        with pytest.raises(Outage, match="timeout"):
            await signer(url, OF_THE_MACHINE, requests)
        ended.set()


async def test_a_process_a_role_and_a_web_identity(profiles, tmp_path):
    async def sts(request):
        if "denied" in (asked := await request.post())["RoleArn"]:
            said = "<Code>AccessDenied</Code><Message>not trusted</Message>"
            return xml(f"<ErrorResponse><Error>{said}</Error></ErrorResponse>", 403)
        return xml(
            f"<Response><{asked['Action']}Result><Credentials><AccessKeyId>role</AccessKeyId>"
            "<SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>"
            f"<Expiration>{LATER}</Expiration></Credentials></{asked['Action']}Result></Response>"
        )

    printed = json.dumps(KEYS | {"Version": 1, "AccessKeyId": "process"})
    (tmp_path / "keys.py").write_text(f"print({printed!r})")
    profiles(
        f"[profile process]\ncredential_process = {sys.executable} {tmp_path / 'keys.py'}\n"
        + "".join(
            f"[profile {name}]\nrole_arn = arn:aws:iam::123456789012:role/{name}\nsource_profile = process\n"
            for name in ("role", "denied")
        )
    )
    async with s3() as (url, requests), serving(sts) as os.environ["AWS_ENDPOINT_URL_STS"]:
        for name in ("process", "role"):
            assert await signer(f"{url}&profile={name}", Settings(), requests) == name
        with pytest.raises(Refusal, match=r"AssumeRole.*not trusted"):
            await signer(f"{url}&profile=denied", Settings(), requests)

        (token := tmp_path / "token").write_text("a token")
        os.environ["AWS_WEB_IDENTITY_TOKEN_FILE"] = str(token)
        os.environ["AWS_ROLE_ARN"] = "arn:aws:iam::123456789012:role/pod"
        assert await signer(url, Settings(), requests) == "role"
        os.environ["AWS_ROLE_ARN"] += "-denied"
        address = os.environ["AWS_ENDPOINT_URL_STS"]
        catalog = open_catalog(Settings(catalog=address, opensearch_aws_region="eu-west-1"))
        with pytest.raises(Refusal, match=r"AssumeRoleWithWebIdentity.*not trusted"):
            await catalog.identity()
        await catalog.close()


async def test_a_reader_sits_out_one_503(fixed_keys):
    answers = [
        error(503, "SlowDown"),
        web.Response(status=502, text="a proxy"),
        web.Response(body=b"x"),
    ]
    async with s3(lambda _: answers.pop(0)) as (url, _):
        assert await open_store(url, Settings()).get("a") == b"x"


async def test_a_policy_scoped_to_a_prefix(fixed_keys):
    def answer(request):
        if prefix := request.query.get("prefix"):
            return listed(*[name for name in ["own/secret"] if name.startswith(prefix)])
        return error(403, "AccessDenied")

    async with s3(answer) as (url, _):
        await (store := open_store(url, Settings())).create()
        with pytest.raises(NotFound):
            await store.get("sec")
        with pytest.raises(Refusal, match="cannot get secret: AccessDenied: its own words"):
            await store.get("secret")
        with pytest.raises(Refusal, match="s3:GetBucketLocation"):
            await open_store(url.partition("&")[0], Settings()).get("a")


async def test_every_put_names_the_kms_key(fixed_keys):
    key = "arn:aws:kms:eu-west-1:123456789012:key/1"
    async with s3() as (url, requests):
        store = open_store(f"{url}&kms_key={key}", Settings())
        await store.put("a", b"x")
        await store.put_new("b", b"x")
        with pytest.raises(BadInput, match="sse"):
            open_store(f"{url}&sse=kms", Settings())
    name = "x-amz-server-side-encryption"
    sent = [(each.headers[name], each.headers[f"{name}-aws-kms-key-id"]) for each in requests]
    assert sent == [("aws:kms", key)] * 2


async def test_an_imports_options_are_not_its_prefix(fixed_keys):
    async with s3(lambda request: listed(request.query["prefix"] + "/a.json")) as (url, _):
        assert [file.path for file in await list_files(url, Settings())] == [
            "s3://bucket/own/a.json"
        ]
        with pytest.raises(BadInput, match="Did you mean 'region'"):
            await list_files(f"{url}&regoin=x", Settings())


@pytest.mark.parametrize(
    ("rule", "effects"),
    [
        ("<Filter/><Expiration><Days>9</Days></Expiration>", ["deletes objects"]),
        (
            "<Prefix>own/ledger</Prefix><Expiration><Date>2030</Date></Expiration>",
            ["deletes objects"],
        ),
        ("<Filter><Prefix>owner/</Prefix></Filter><Expiration><Days>9</Days></Expiration>", []),
        ("<Filter><Tag><Key>a</Key></Tag></Filter><Expiration><Days>9</Days></Expiration>", []),
        (
            "<Expiration><ExpiredObjectDeleteMarker>true</ExpiredObjectDeleteMarker></Expiration>",
            [],
        ),
        (
            "<Transition><StorageClass>GLACIER_IR</StorageClass></Transition>"
            "<Transition><StorageClass>DEEP_ARCHIVE</StorageClass></Transition>",
            ["moves objects to DEEP_ARCHIVE"],
        ),
    ],
)
def test_lifecycle_rules_that_would_hide_packs(rule, effects):
    text = f'<L xmlns="urn:s3"><Rule><Status>Enabled</Status>{rule}</Rule></L>'.encode()
    assert [each.effect for each in read_bucket_rules(lambda _: text, "own/").lifecycle] == effects
