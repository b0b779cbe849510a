"""Requests to OpenSearch: TLS, credentials, and what a failure means."""

import ssl
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
import opensearchpy

from histvault.errors import BadInput, HistvaultError, Outage, Refusal, ServiceError
from histvault.settings import Settings

NO_INDEX = "index_not_found_exception"
_SHARD_IS_STARTING = ("illegal_index_shard_state_exception", "no_shard_available_action_exception")
_TIMEOUT_SECONDS = 60


class RequestFailed(HistvaultError):
    """A request that OpenSearch answered with an error, whose name for it is `kind`."""

    def __init__(self, service: str, status: int, error: Any) -> None:
        self.status, self.kind = status, error.get("type") if isinstance(error, dict) else None
        super().__init__(f"{service} answered {status}: {reason_of(error)}")


class _ShardStarting(Outage):
    """Another process may have only just created the index."""

    min_retry_seconds = 10


def reason_of(error: Any) -> str:
    if not isinstance(error, dict):
        return str(error)[:300]
    error = (error.get("root_cause") or [error])[0]
    return f"{error.get('type')}: {error.get('reason')}"[:300]


class OpenSearchClient:
    """A connection to OpenSearch, which does not retry."""

    def __init__(self, url: str, settings: Settings) -> None:
        try:
            parts = urlsplit(url)
            port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError as error:
            raise BadInput(f"The catalog's URL cannot be used: {error}") from None
        self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        self.service = f"OpenSearch at {self.address}"
        username = settings.opensearch_username or unquote(parts.username or "")
        password = settings.opensearch_password or unquote(parts.password or "")
        auth = (username, password) if username else None
        # The connection alone: the full client would add retries and a slower JSON parser.
        self._connection = opensearchpy.AsyncHttpConnection(
            host=parts.hostname or "",
            port=port,
            url_prefix=parts.path.rstrip("/"),
            use_ssl=parts.scheme == "https",
            ssl_context=_tls(settings.opensearch_ca_file) if parts.scheme == "https" else None,
            http_auth=_sigv4(settings) if settings.opensearch_aws_region else auth,
            timeout=_TIMEOUT_SECONDS,
            maxsize=32,
        )

    async def request(
        self, method: str, path: str, body: Any = None, into: Any = dict, **params: str
    ) -> Any:
        """One attempt, decoded `into` a type. Raises ServiceError or RequestFailed."""
        if body is not None and not isinstance(body, bytes):
            body = msgspec.json.encode(body)
        try:
            status, _, text = await self._connection.perform_request(
                method, path, params, body, ignore=range(300, 600)
            )
        except opensearchpy.ConnectionError as error:
            is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error.info)
            raise (Refusal if is_untrusted else Outage)(self.service, error.info) from None
        if status == 401:
            raise Refusal(self.service, "it refused the credentials (401)")
        try:
            reply = msgspec.json.decode(text, type=into if status < 300 else dict)
        except msgspec.DecodeError:
            raise Outage(self.service, f"the reply ({status}) is not OpenSearch's") from None
        if status < 300:
            return reply
        failed = RequestFailed(self.service, status, reply.get("error", reply))
        if status in (400, 404, 409) and failed.kind != "index_closed_exception":
            raise failed
        raise self.failure(status, reply.get("error", reply))

    def failure(self, status: int, error: Any) -> ServiceError:
        # A block is 403 too, and a full disk's ends by itself.
        is_denied = status == 403 and "cluster_block" not in reason_of(error)
        is_starting = reason_of(error).startswith(_SHARD_IS_STARTING)
        kind = Refusal if is_denied else _ShardStarting if is_starting else Outage
        return kind(self.service, f"{status} {reason_of(error)}")

    async def close(self) -> None:
        await self._connection.close()


def _tls(ca_file: str) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file or None)
    except OSError as error:
        raise BadInput(f"Cannot use opensearch_ca_file {ca_file}: {error}") from None


def _sigv4(settings: Settings) -> Any:
    import botocore.session

    session = botocore.session.get_session()
    if not settings.cloud_credentials:
        for provider in ("iam-role", "container-role"):
            session.get_component("credential_provider").remove(provider)
    if (credentials := session.get_credentials()) is None:
        raise BadInput("opensearch_aws_region is set, but no AWS credentials were found.")
    return opensearchpy.AWSV4SignerAsyncAuth(credentials, settings.opensearch_aws_region)
