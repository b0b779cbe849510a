"""TLS and credentials, and what is said when they or an address are wrong.

The dev server has no TLS and this OpenSearch no security plugin, so a proxy stands before each.
"""

import ssl
from contextlib import asynccontextmanager

import aiohttp
import grpc
import pytest
import trustme
from aiohttp import web
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from dev.proxy import temporal_proxy
from dev.stack.server import free_port
from dev.stack.servers import PASSWORD, USER
from histvault.errors import Refusal
from histvault.settings import Settings
from histvault.storage.catalogs import open_catalog
from tests.support import about, quick_runs, serving


@pytest.fixture
def authority(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate = authority.issue_cert("client")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "client.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "client.key")
    return authority


def grpc_tls(authority, name, mutual):
    certificate = authority.issue_cert(name)
    pair = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
    return grpc.ssl_server_credentials(
        [pair], authority.cert_pem.bytes() if mutual else None, mutual
    )


async def test_temporal_with_mtls_from_flags(embedded, stack, client, authority, tmp_path):
    (key,) = await quick_runs(client, 1)
    async with temporal_proxy(
        stack.temporal.address, tls=grpc_tls(authority, "t.test", True)
    ) as address:
        server = (
            "--address",
            address,
            "--tls-ca-path",
            tmp_path / "ca.pem",
            "--tls-server-name",
            "t.test",
        )
        mine = (
            "--tls-cert-path",
            tmp_path / "client.pem",
            "--tls-key-path",
            tmp_path / "client.key",
        )
        assert address in (await embedded.run("archive", *about(key), *server, code=1)).err
        assert "together" in (await embedded.run("archive", *server, *mine[:2], code=2)).err
        assert (await embedded.json("archive", *about(key), *server, *mine))["archived"] == 1


async def test_temporal_with_an_api_key_from_a_profile(
    embedded, stack, client, authority, tmp_path
):
    async def check_key(call):
        if dict(call.context.invocation_metadata()).get("authorization") != "Bearer right":
            await call.context.abort(grpc.StatusCode.UNAUTHENTICATED, "invalid API key")
        return await call.forward()

    await quick_runs(client, 1)
    del embedded.env["TEMPORAL_ADDRESS"]
    tls = grpc_tls(authority, "127.0.0.1", False)
    async with temporal_proxy(stack.temporal.address, check_key, tls) as address:
        profiles = tmp_path / "temporal.toml"
        profiles.write_text(
            f'[profile.prod]\naddress = "{address}"\nnamespace = "{client.namespace}"\n'
            f'api_key = "right"\n'
            f'[profile.prod.tls]\nserver_ca_cert_path = "{tmp_path / "ca.pem"}"\n'
        )
        embedded.env |= {"TEMPORAL_CONFIG_FILE": str(profiles), "TEMPORAL_PROFILE": "prod"}
        refused = await embedded.run("archive", env={"TEMPORAL_API_KEY": "hunter2"}, code=1)
        assert "invalid API key" in refused.err and "hunter2" not in refused.err
        assert "nope" in (await embedded.run("archive", "--profile", "nope", code=2)).err
        assert (await embedded.json("archive", "-w", "run-0"))["archived"] == 1
    assert (await embedded.json("describe", "-w", "run-0"))["namespace"] == client.namespace


@asynccontextmanager
async def guarded_opensearch(stack, authority, is_allowed):
    async def handle(request):
        body = await request.read()
        if not is_allowed(request, body):
            return web.Response(status=401, text="Unauthorized")
        url, headers = stack.opensearch.url + request.raw_path, {"Content-Type": "application/json"}
        async with session.request(
            request.method, url, data=body or None, headers=headers
        ) as reply:
            return web.Response(
                status=reply.status, body=await reply.read(), content_type="application/json"
            )

    context, port = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), free_port()
    authority.issue_cert("127.0.0.1").configure_cert(context)
    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=context).start()
    async with aiohttp.ClientSession() as session:
        yield f"https://127.0.0.1:{port}"
    await runner.cleanup()


def has_password(request, _):
    return request.headers.get("Authorization") == aiohttp.BasicAuth("admin", "p:w@").encode()


def has_signature(request, body):
    header = request.headers.get("Authorization", "")
    signed = header.partition("SignedHeaders=")[2].partition(",")[0].split(";")
    # Amazon's load balancer does not pass this one on as it is.
    headers = {name: request.headers[name] for name in signed if name not in ("", "connection")}
    expected = AWSRequest(request.method, str(request.url), headers, body)
    expected.context["timestamp"] = request.headers.get("X-Amz-Date", "")
    signer = SigV4Auth(Credentials(USER, PASSWORD), "es", "eu-west-1")
    text = signer.string_to_sign(expected, signer.canonical_request(expected))
    return header.endswith(signer.signature(text, expected))


@pytest.mark.parametrize(
    ("check", "login"),
    [
        (
            has_password,
            {"HISTVAULT_OPENSEARCH_USERNAME": "admin", "HISTVAULT_OPENSEARCH_PASSWORD": "p:w@"},
        ),
        (has_signature, {"HISTVAULT_OPENSEARCH_AWS_REGION": "eu-west-1"}),
    ],
)
async def test_opensearch_with_tls_and_credentials(
    cluster, stack, client, authority, tmp_path, check, login
):
    (key,) = await quick_runs(client, 1)
    async with guarded_opensearch(stack, authority, check) as url:
        cluster.env["HISTVAULT_CATALOG"] = url
        assert "CERTIFICATE_VERIFY_FAILED" in (await cluster.run("count", code=1)).err
        cluster.env["HISTVAULT_OPENSEARCH_CA_FILE"] = str(tmp_path / "ca.pem")
        assert "refused the credentials" in (await cluster.run("count", code=1)).err
        await cluster.run("archive", *about(key), env=login)
        assert await cluster.json("count", env=login) == {"count": 1}


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ('{"Message": "User: x is not authorized to perform: es:ESHttpGet"}', "es:ESHttpGet"),
        (
            '{"error": {"type": "security_exception", "reason": "no permissions for [a]"}}',
            "for [a]",
        ),
        ("<h1>Forbidden</h1>", "Forbidden"),
    ],
)
async def test_opensearchs_refusal_names_the_request_and_has_its_words(answer, said):
    async def refuse(_):
        return web.Response(status=403, text=answer)

    async with serving(refuse) as url:
        # The first node is down.
        catalog = open_catalog(Settings(catalog=f"http://127.0.0.1:{free_port()}, {url}"))
        with pytest.raises(Refusal, match="refused GET /histvault/_mapping: 403") as raised:
            await catalog.identity()
        await catalog.close()
    assert said in str(raised.value)


NOWHERE = "127.0.0.1:NOWHERE"


@pytest.mark.parametrize(
    ("setting", "value", "named"),
    [
        ("TEMPORAL_ADDRESS", NOWHERE, f"Temporal at {NOWHERE}"),
        ("TEMPORAL_NAMESPACE", "no-such", "no namespace 'no-such'"),
        ("HISTVAULT_KAFKA_BROKERS", NOWHERE, f"Kafka at {NOWHERE}"),
        ("HISTVAULT_CATALOG", f"http://me:hunter2@{NOWHERE}", f"OpenSearch at http://{NOWHERE}"),
        ("AWS_ENDPOINT_URL", f"http://{NOWHERE}", f"at {NOWHERE}"),
        ("AWS_SECRET_ACCESS_KEY", "hunter2", "SignatureDoesNotMatch"),
    ],
)
async def test_a_wrong_address_or_credential_fails_at_start(cluster, setting, value, named):
    port = str(free_port())
    value, named = value.replace("NOWHERE", port), named.replace("NOWHERE", port)
    error = (await cluster.run("produce", env={setting: value}, code=1)).err
    assert named in error and "hunter2" not in error


async def test_with_the_index_down_a_search_is_an_error(cluster, shop):
    await cluster.archive(shop.namespace)
    await cluster.opensearch("POST", "-records-*/_close")
    failed = await cluster.run("list", "-o", "json", code=1)
    assert failed.out == "" and "closed" in failed.err
    await cluster.opensearch("POST", "-records-*/_open")
