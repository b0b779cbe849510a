"""Credentials that are replaced or refused while a process runs, and the services of readers."""

import os
import time

import grpc
import jwt
import pytest
import trustme
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec
from temporalio.api.history.v1 import HistoryEvent

from dev.proxy import temporal_proxy
from histvault.errors import BadInput, NamespaceError, Outage, Refusal
from histvault.retrieval.codec import Codec
from histvault.runtime.health import Health
from histvault.serving import issuer
from histvault.serving.auth import Authenticator
from histvault.settings import Settings, load_settings
from histvault.temporal.client import Temporal
from histvault.temporal.connection import load_connection
from tests.support import serving, serving_json


async def test_a_replaced_key_is_taken_up_and_a_refused_one_shows(stack, shop, tmp_path):
    accepted, code = "Bearer first", grpc.StatusCode.PERMISSION_DENIED

    async def check_key(call):
        if dict(call.context.invocation_metadata())["authorization"] != accepted:
            await call.context.abort(code, "Request unauthorized.")
        return await call.forward()

    (key := tmp_path / "key").write_text("first\r\n")
    os.environ["TEMPORAL_API_KEY_FILE"], health = str(key), Health()
    health.started = True
    async with (
        temporal_proxy(stack.temporal.address, check_key) as address,
        Temporal(load_connection(address=address, tls=False), Settings()) as temporal,
    ):
        accepted = "Bearer second"
        with pytest.raises(NamespaceError, match=r"CountWorkflowExecutions.*Request unauthorized"):
            await temporal.count_runs(shop.namespace, "")
        is_ready, report = health.report("/readyz")
        assert not is_ready and shop.namespace in report["denied"][0]
        assert health.report("/healthz")[0]
        code = grpc.StatusCode.UNAUTHENTICATED
        key.write_text("")
        with pytest.raises(Refusal, match="refused the credentials for CountWorkflowExecutions"):
            await temporal.count_runs(shop.namespace, "")
        with pytest.raises(BadInput, match="one line"):
            load_connection(address=address)
        key.write_text("second")
        assert await temporal.count_runs(shop.namespace, "") == 100
        assert health.report("/readyz")[0]


async def test_a_renewed_certificate_is_taken_up(stack, shop, tmp_path):
    authority, paths = trustme.CA(), {name: tmp_path / name for name in ("ca", "cert", "key")}

    def issue(name):
        certificate = authority.issue_cert(name)
        certificate.cert_chain_pems[0].write_to_path(paths["cert"])
        certificate.private_key_pem.write_to_path(paths["key"])

    async def check_certificate(call):
        if list(call.context.peer_identities()) != [valid]:
            await call.context.abort(grpc.StatusCode.UNAVAILABLE, "Socket closed")
        return await call.forward()

    authority.cert_pem.write_to_path(paths["ca"])
    issue((valid := b"old").decode())
    own = authority.issue_cert("127.0.0.1")
    pair = own.private_key_pem.bytes(), own.cert_chain_pems[0].bytes()
    tls = grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), True)
    flags = {f"tls_{name}_path": str(path) for name, path in paths.items()}
    async with (
        temporal_proxy(stack.temporal.address, check_certificate, tls) as address,
        Temporal(load_connection(address=address, **flags), Settings()) as temporal,
    ):
        issue((valid := b"new").decode())
        assert await temporal.count_runs(shop.namespace, "") == 100


@pytest.mark.parametrize("own", [{}, {"TEMPORAL_GRPC_META_TEMPORAL_NAMESPACE": "from-the-profile"}])
async def test_the_namespaces_header_goes_once(stack, shop, own):
    sent = {}

    async def note(call):
        headers = call.context.invocation_metadata()
        sent[call.method] = [value for name, value in headers if name == "temporal-namespace"]
        return await call.forward()

    os.environ.update(own, TEMPORAL_NAMESPACE="usual")
    async with (
        temporal_proxy(stack.temporal.address, note) as address,
        Temporal(load_connection(address=address), Settings()) as temporal,
    ):
        await temporal.count_runs(shop.namespace, "")
    assert sent["CountWorkflowExecutions"] == [shop.namespace]
    assert sent["GetSystemInfo"] == (list(own.values()) or ["usual"])


@pytest.mark.parametrize("limit", [100 * 1024, 20_000])
async def test_payloads_go_to_the_codec_server_in_requests_that_it_takes(limit):
    async def decode(request):
        if len(body := await request.read()) > limit:
            return web.Response(status=413)
        return web.Response(body=body.replace(b'"data": "AAAA', b'"data": "////'))

    def signal(size):
        event = HistoryEvent()
        event.workflow_execution_signaled_event_attributes.input.payloads.add(data=bytes(size))
        return event

    async with serving(decode) as url:
        await Codec(url).decode("shop", events := [signal(10_000 + n) for n in range(40)])
        with pytest.raises(Refusal, match=r"413.*a payload of 200,000 bytes"):
            await Codec(url).decode("shop", [signal(10), signal(200_000)])
    decoded = [
        each.workflow_execution_signaled_event_attributes.input.payloads[0].data for each in events
    ]
    assert decoded == [b"\xff" * 3 + bytes(9997 + n) for n in range(40)]


def test_temporals_codec_server_is_used_unless_another_is_named():
    os.environ.update(TEMPORAL_CODEC_ENDPOINT="http://theirs", TEMPORAL_CODEC_AUTH="secret")
    assert (load_settings().codec_endpoint, load_settings().codec_auth) == (
        "http://theirs",
        "secret",
    )
    assert load_settings(codec_endpoint="http://ours").codec_auth == ""


async def test_tokens_outlast_an_unreachable_issuer_for_a_while(monkeypatch):
    key = ec.generate_private_key(ec.SECP256R1())

    async def discovery(_):
        return {"jwks_uri": f"{url}/keys"}

    async def keys(_):
        public = jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True)
        return {"keys": [public | {"kid": "1"}]}

    async with serving_json({"/.well-known/openid-configuration": discovery, "/keys": keys}) as url:
        settings = Settings(
            oidc_issuer=url, oidc_audience="a", oidc_permissions_claim="roles", audit_file="-"
        )
        await (authenticator := Authenticator(settings)).start()
    claims = {"sub": "x", "iss": url, "aud": "a", "exp": time.time() + 3600, "roles": ["shop:read"]}
    token = f"Bearer {jwt.encode(claims, key, 'ES256', {'kid': '1'})}"
    monkeypatch.setattr(issuer, "_FRESH_SECONDS", 0)
    monkeypatch.setattr(issuer, "_PAUSE_SECONDS", 0)
    for _ in range(2):
        assert (await authenticator.admit(token, "http", "/")).permissions == {("shop", "read")}
    monkeypatch.setattr(issuer, "_STALE_SECONDS", 0)
    with pytest.raises(Outage, match="OIDC issuer"):
        await authenticator.admit(token, "http", "/")
