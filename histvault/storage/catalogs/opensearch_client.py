"""Requests to OpenSearch: TLS, credentials, and what a failure means."""

import asyncio
import re
import ssl
from collections import deque
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import aiohttp
import msgspec
import opensearchpy
from opensearchpy.helpers.signer import AWSV4Signer

from histvault.errors import BadInput, BriefOutage, HistvaultError, Outage, Refusal, ServiceError
from histvault.runtime.retries import awaiting_answer
from histvault.settings import Settings
from histvault.storage.aws import AwsCredentials

NO_INDEX = "index_not_found_exception"
# Another process has only just created the index, or a replica is taking over from a lost node.
_SHARD_IS_MOVING = (
    "illegal_index_shard_state_exception",
    "no_shard_available_action_exception",
    "node_not_connected_exception",
    "node_disconnected_exception",
    "connect_transport_exception",
)
_PASSING = (502, 503, 504)
# With segment replication, a refresh does not reach replicas, so only primaries are searched.
SEARCH_OPTIONS = {"preference": "_primary", "allow_partial_search_results": "false"}
_TIMEOUT_SECONDS = 60


class RequestFailed(HistvaultError):
    """A request that OpenSearch answered with an error, whose name for it is `kind`."""

    def __init__(self, service: str, status: int, error: Any) -> None:
        self.status, self.kind = status, error.get("type") if isinstance(error, dict) else None
        super().__init__(f"{service} answered {status}: {reason_of(error)}")


def reason_of(error: Any) -> str:
    if not isinstance(error, dict):
        return str(error)[:300]
    # Amazon's own front end words its refusals like this.
    if said := error.get("Message") or error.get("message"):
        return str(said).partition("\n")[0][:500]
    error = (error.get("root_cause") or [error])[0]
    return f"{error.get('type')}: {error.get('reason')}"[:500]


class OpenSearchClient:
    """A connection to one node of OpenSearch at a time, which does not repeat a request."""

    def __init__(self, urls: str, settings: Settings) -> None:
        """Several nodes are separated by commas."""
        self._aws: AwsCredentials | None = None
        self._region = settings.opensearch_aws_region
        if self._region:
            self._aws = AwsCredentials(
                None, self._region, of_the_machine=settings.cloud_credentials
            )
        addresses, self._nodes = [], deque[opensearchpy.AsyncHttpConnection]()
        for url in re.split(r"\s*,\s*(?=https?://)", urls):
            try:
                parts = urlsplit(url)
                self._nodes.append(self._connection(parts, settings))
            except ValueError:
                raise BadInput(
                    "The catalog's URL cannot be used. It is like https://host:9200, and several "
                    "whole URLs are separated by commas."
                ) from None
            host = parts.netloc.rpartition("@")[2]
            addresses.append(f"{parts.scheme}://{host}{parts.path.rstrip('/')}")
        self.address = addresses[0]
        self.service = f"OpenSearch at {','.join(addresses)}"
        # The Date header of the last reply, which Amazon and proxies send.
        self.date: str | None = None

    def _connection(self, url: SplitResult, settings: Settings) -> opensearchpy.AsyncHttpConnection:
        username = settings.opensearch_username or unquote(url.username or "")
        password = settings.opensearch_password or unquote(url.password or "")
        is_secure = url.scheme == "https"
        login: Any = self._sign if self._aws else (username, password) if username else None
        if "," in (url.hostname or ","):
            raise ValueError(url.hostname)
        # The connection alone: the full client would add retries and a slower JSON parser.
        return opensearchpy.AsyncHttpConnection(
            host=url.hostname or "",
            port=url.port or (443 if is_secure else 80),
            url_prefix=url.path.rstrip("/"),
            use_ssl=is_secure,
            ssl_context=_tls(settings.opensearch_ca_file) if is_secure else None,
            http_auth=login,
            timeout=_TIMEOUT_SECONDS,
            maxsize=32,
        )

    def _sign(self, method: str, url: str, body: bytes | None, **_: Any) -> dict[str, str]:
        # Without the headers: a load balancer changes some of them, and that breaks a signature.
        return AWSV4Signer(self._keys, self._region).sign(method, url, body)

    async def _send(
        self, method: str, path: str, body: bytes | None, params: dict[str, str]
    ) -> tuple[int, str]:
        if self._aws:
            self._keys = self._aws.fixed or await asyncio.to_thread(self._aws.keys)
        untried = len(self._nodes)
        while True:
            node, untried = self._nodes[0], untried - 1
            try:
                status, headers, text = await node.perform_request(
                    method, path, params, body, ignore=range(300, 600)
                )
            except opensearchpy.ConnectionError as error:
                self._leave(node)
                cause = str(error.info) or "no answer in time"
                if not isinstance(error.info, aiohttp.ClientConnectorError):
                    # It may have been carried out, so only the caller knows whether to repeat it.
                    raise BriefOutage(self.service, cause) from None
                if not untried:
                    kind = Refusal if "CERTIFICATE_VERIFY_FAILED" in cause else Outage
                    raise kind(self.service, cause) from None
                continue
            if status > 500:
                self._leave(node)
            self.date = headers.get("Date")
            return status, text

    def _leave(self, node: opensearchpy.AsyncHttpConnection) -> None:
        if self._nodes[0] is node:
            self._nodes.rotate(-1)

    async def request(
        self, method: str, path: str, body: Any = None, into: Any = dict, **params: str
    ) -> Any:
        """One attempt, decoded `into` a type. Raises ServiceError or RequestFailed."""
        if body is not None and not isinstance(body, bytes):
            body = msgspec.json.encode(body)
        with awaiting_answer(self.service):
            status, text = await self._send(method, path, body, params)
        try:
            reply = msgspec.json.decode(text, type=into if status < 300 else dict)
        except msgspec.DecodeError:
            if status not in (401, 403, *_PASSING):
                raise Outage(self.service, f"the reply ({status}) is not OpenSearch's") from None
            reply = {"error": " ".join(text.split())}
        if status < 300:
            return reply
        failed = RequestFailed(self.service, status, reply.get("error", reply))
        if status in (400, 404, 409) and failed.kind != "index_closed_exception":
            raise failed
        raise self.failure(status, reply.get("error", reply), f"{method} {path}")

    def failure(self, status: int, error: Any, action: str = "") -> ServiceError:
        reason = reason_of(error)
        cause = f"{status} {reason}"
        # A block is 403 too, and a full disk's ends by itself.
        if status in (401, 403) and "cluster_block" not in reason:
            what = f"the credentials for {action}" if status == 401 else action or "a write"
            return Refusal(self.service, f"it refused {what}: {cause}")
        is_brief = status in _PASSING and "index_closed" not in reason
        is_brief = is_brief or reason.startswith(_SHARD_IS_MOVING)
        return (BriefOutage if is_brief else Outage)(self.service, cause)

    async def create_index(self, index: str, body: dict[str, Any]) -> None:
        """With a replica where there is a node for it, or a copy in each zone that is enforced."""

        async def create(copies: int) -> None:
            settings = body["settings"] | {"auto_expand_replicas": f"0-{copies - 1}"}
            await self.request("PUT", f"/{index}", body | {"settings": settings})

        try:
            await create(2)
        except RequestFailed as error:
            if not (zones := re.search(r"awareness attributes \[(\d+)\]", str(error))):
                raise
            await create(int(zones[1]))

    async def close(self) -> None:
        for node in self._nodes:
            await node.close()


def _tls(ca_file: str) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file or None)
    except OSError as error:
        raise BadInput(f"Cannot use opensearch_ca_file {ca_file}: {error}") from None
