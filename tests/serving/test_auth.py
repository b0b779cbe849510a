"""Every endpoint, RPC and tool, with every kind of caller who must not read a namespace."""

import json
import ssl
import time

import grpc
import httpx
import jwt
import pytest
import temporalio.api.workflowservice.v1 as service
import trustme
from cryptography.hazmat.primitives.asymmetric import rsa
from temporalio.api.operatorservice.v1 import ListSearchAttributesRequest
from temporalio.client import Client, TLSConfig

from dev.proxy import temporal_proxy
from histvault.serving.gateway.workflow_service import WorkflowService
from histvault.serving.web import pages
from histvault.temporal.rpc import OPERATOR_SERVICE, WORKFLOW_SERVICE
from tests.site import Site
from tests.support import serving_json

KEY, STRANGERS_KEY = (rsa.generate_private_key(65537, 2048) for _ in range(2))
READER, WRITER, EXPIRED, OUTSIDER = (
    f"{name}-0123456789abcdef" for name in ("reader", "writer", "expired", "outsider")
)
# These tell nothing of any namespace that the caller may not read.
FOR_ANY_CALLER = ("GetSystemInfo", "GetClusterInfo", "ListNamespaces")


@pytest.fixture(scope="module")
async def guarded(stack, zoo, tmp_path_factory):
    async def discovery(_):
        return {"jwks_uri": f"{issuer}/keys"}

    async def keys(_):
        return {
            "keys": [
                jwt.algorithms.RSAAlgorithm.to_jwk(KEY.public_key(), as_dict=True) | {"kid": "1"}
            ]
        }

    site = Site.embedded(stack, tmp_path_factory.mktemp("guarded"))
    await site.run("archive", "-n", zoo.namespace, "-n", zoo.other.namespace)
    async with serving_json(
        {"/.well-known/openid-configuration": discovery, "/keys": keys}
    ) as issuer:
        site.configure(f"""
            oidc_issuer = "{issuer}"
            oidc_audience = "histvault"
            tokens = [
                {{name = "reader", token = "{READER}", permissions = ["{zoo.namespace}:read"]}},
                {{name = "writer", token = "{WRITER}", permissions = ["temporal-system:write"]}},
                {{name = "old", token = "{EXPIRED}", permissions = ["temporal-system:admin"], expires = 2020-01-01}},
                {{name = "outsider", token = "{OUTSIDER}", permissions = ["{zoo.other.namespace}:admin"]}},
            ]""")

        def signed(key=KEY, namespace=zoo.namespace, **claims):
            usual = {"sub": "someone", "iss": issuer, "aud": "histvault", "exp": time.time() + 3600}
            return jwt.encode(
                usual | {"permissions": [f"{namespace}:write"]} | claims, key, "RS256", {"kid": "1"}
            )

        async with site.serving() as server:
            server.site, server.signed = site, signed
            yield server


def bearer(token):
    return {"authorization": f"Bearer {token}"} if token else {}


async def every_call(server, zoo, token):
    """Each call's name, with "ok", "unauthenticated" or "forbidden"."""
    outcomes, namespace = {}, zoo.namespace
    run_id = (await zoo.client.get_workflow_handle("failed").describe()).run_id
    run = {"namespace": namespace, "workflowId": "failed", "runId": run_id}
    asked = run | {"text": "the card", "event": 1, "fromEvent": 1}
    of_status = {200: "ok", 202: "ok", 401: "unauthenticated", 403: "forbidden"}
    async with httpx.AsyncClient(base_url=server.http, headers=bearer(token), timeout=60) as http:
        for path, methods in (await http.get("/openapi.json")).json()["paths"].items():
            for method in methods:
                reply = await http.request(
                    method, path.replace("{name}", "workflow-types"), params=asked, json=run
                )
                outcomes[path] = of_status[reply.status_code]

        for path in (
            route.path for route in pages.router.routes if route.path not in pages.PUBLIC_PATHS
        ):
            outcomes[path] = of_status[(await http.get(path, params=asked)).status_code]
        # The overview names no namespace, so it shows whichever the caller may read.
        if outcomes["/"] == "ok" and namespace not in (await http.get("/")).text:
            outcomes["/"] = "nothing"

        async def mcp(method, token, **params):
            headers = {"accept": "application/json, text/event-stream", **bearer(token)}
            return await http.post(
                "/mcp",
                headers=headers,
                json={"jsonrpc": "2.0", "id": 1, "method": method, "params": params},
            )

        for tool in (await mcp("tools/list", READER)).json()["result"]["tools"]:
            usual = {"namespace": namespace, "workflow_id": "failed", "name": "workflow-types"}
            takes = tool["inputSchema"]["properties"]
            arguments = {k: v for k, v in (usual | {"text": "the card"}).items() if k in takes}
            reply = await mcp("tools/call", token, name=tool["name"], arguments=arguments)
            outcomes[tool["name"]] = of_status[reply.status_code]
            if reply.is_success and reply.json()["result"].get("isError"):
                assert "no permission" in reply.text
                outcomes[tool["name"]] = "forbidden"

    async with grpc.aio.insecure_channel(server.grpc) as channel:
        for name in filter(lambda name: name[0].isupper(), dir(WorkflowService)):
            is_operator = name == "ListSearchAttributes"
            request = (
                ListSearchAttributesRequest()
                if is_operator
                else getattr(service, f"{name}Request")()
            )
            if hasattr(request, "namespace"):
                request.namespace = namespace
            if hasattr(request, "execution"):
                request.execution.workflow_id = "failed"
            call = channel.unary_unary(
                (OPERATOR_SERVICE if is_operator else WORKFLOW_SERVICE) + name
            )
            try:
                reply = await call(
                    request.SerializeToString(), metadata=list(bearer(token).items())
                )
                is_empty = name in FOR_ANY_CALLER and namespace.encode() not in reply
                outcomes[name] = "nothing" if is_empty else "ok"
            except grpc.aio.AioRpcError as error:
                outcomes[name] = {
                    "UNAUTHENTICATED": "unauthenticated",
                    "PERMISSION_DENIED": "forbidden",
                }[error.code().name]
    return outcomes


@pytest.mark.parametrize(
    ("token", "expected"),
    [
        (lambda *_: None, {"unauthenticated"}),
        (lambda *_: "not-a-token", {"unauthenticated"}),
        (lambda *_: EXPIRED, {"unauthenticated"}),
        (lambda signed, _: signed(exp=time.time() - 60), {"unauthenticated"}),
        (lambda signed, _: signed(aud="another-service"), {"unauthenticated"}),
        (lambda signed, _: signed(iss="https://elsewhere.test"), {"unauthenticated"}),
        (lambda signed, _: signed(STRANGERS_KEY), {"unauthenticated"}),
        (lambda *_: OUTSIDER, {"forbidden", "nothing"}),
        (lambda signed, other: signed(namespace=other), {"forbidden", "nothing"}),
        (lambda *_: WRITER, {"ok", "nothing"}),
        (lambda signed, _: signed(), {"ok", "nothing"}),
    ],
)
async def test_every_call_checks_the_caller(guarded, zoo, token, expected):
    audit = guarded.site.folder / "data/audit.jsonl"
    before = len(audit.read_text().splitlines())
    outcomes = await every_call(guarded, zoo, token(guarded.signed, zoo.other.namespace))
    assert (
        len(outcomes) >= 26
        and {name: each for name, each in outcomes.items() if each not in expected} == {}
    )
    logged = [json.loads(line)["outcome"] for line in audit.read_text().splitlines()[before:]]
    assert (
        logged.count("allowed" if "ok" in expected else "refused")
        >= len(outcomes) - len(FOR_ANY_CALLER) - 1
    )
    assert "0123456789abcdef" not in audit.read_text() and "the card" not in audit.read_text()


async def test_searches_and_counts_show_only_the_callers_namespaces(guarded, zoo):
    async with httpx.AsyncClient(
        base_url=f"{guarded.http}/api/v1", headers=bearer(OUTSIDER)
    ) as http:
        query = {"query": f"Namespace = '{zoo.namespace}' OR WorkflowId IS NOT NULL"}
        assert [
            run["workflowId"] for run in (await http.get("/runs", params=query)).json()["runs"]
        ] == ["other-type"]
        assert (await http.get("/count", params=query)).json() == {"count": 1}
        for path in ("/status", "/fields"):
            assert zoo.namespace not in (text := (await http.get(path)).text) and "Born" not in text
        event = {"namespace": zoo.namespace, "workflowId": "a", "runId": "0" * 32}
        assert (
            await http.post("/close-events", json=event, headers=bearer(READER))
        ).status_code == 403


async def test_other_hosts_and_sites_are_refused(zoo_server):
    async with httpx.AsyncClient(base_url=zoo_server.http) as http:
        for headers in ({"host": "rebound.test"}, {"origin": "https://elsewhere.test"}):
            assert (await http.get("/api/v1/count", headers=headers)).status_code == 403
            assert (await http.post("/mcp", headers=headers, json={})).status_code == 403


async def test_off_loopback_it_will_not_start_without_authentication(embedded):
    assert "needs authentication" in (await embedded.run("serve", "--host", "0.0.0.0", code=2)).err


async def test_upstream_gets_the_callers_credentials_and_only_permitted_calls(guarded, zoo, stack):
    seen = set()

    async def note_credentials(call):
        seen.add(dict(call.context.invocation_metadata()).get("authorization"))
        return await call.forward()

    async with (
        temporal_proxy(stack.temporal.address, note_credentials) as address,
        guarded.site.serving(
            "--upstream", address, "--api-key", "histvaults-own", "--no-tls"
        ) as server,
    ):
        client = await Client.connect(
            server.grpc, namespace=zoo.namespace, api_key=READER, tls=False
        )
        assert (
            await client.get_workflow_handle("failed").describe()
        ).raw_info.state_transition_count
        with pytest.raises(Exception, match="no permission to write"):
            await client.start_workflow("Echo", id="intruder", task_queue="nobody")
        listed = await client.workflow_service.list_namespaces(
            service.ListNamespacesRequest(page_size=1000)
        )
        assert [each.namespace_info.name for each in listed.namespaces] == [zoo.namespace]
    assert seen == {f"Bearer {READER}"}


async def test_it_serves_tls(guarded, zoo, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    files = {"HISTVAULT_SERVE_CERT_FILE": str(pem), "HISTVAULT_SERVE_KEY_FILE": str(pem)}
    authority.configure_trust(trust := ssl.create_default_context())
    async with guarded.site.serving(**files) as server, httpx.AsyncClient(verify=trust) as http:
        count = (await http.get(f"{server.http}/api/v1/count", headers=bearer(READER))).json()[
            "count"
        ]
        tls = TLSConfig(server_root_ca_cert=authority.cert_pem.bytes())
        client = await Client.connect(server.grpc, namespace=zoo.namespace, api_key=READER, tls=tls)
        assert (
            server.http.startswith("https://") and (await client.count_workflows()).count == count
        )
        assert await server.stop() == 0
