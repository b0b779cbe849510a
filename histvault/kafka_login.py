"""TLS and SASL for Kafka, from files that may be replaced while a service runs."""

import asyncio
import logging
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from aiokafka.helpers import create_ssl_context

from histvault.errors import BadInput
from histvault.runtime import retries
from histvault.runtime.logs import log
from histvault.settings import Settings, read_secret

_RENEWAL_SECONDS = 5
_RECENT_SECONDS = 30


class KafkaLogin:
    """How clients connect. Raises BadInput if the settings or their files cannot be used."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        if settings.kafka_password and settings.kafka_password_file:
            raise BadInput("Give either kafka_password or kafka_password_file, not both.")
        names = settings.kafka_ca_file, settings.kafka_cert_file, settings.kafka_key_file
        self._files = [Path(name) for name in (*names, settings.kafka_password_file) if name]
        self._contents = self._read_files()
        self._options = _connection_options(settings)

    def _read_files(self) -> list[bytes]:
        with suppress(OSError):
            return [file.read_bytes() for file in self._files]
        return []

    def options(self) -> dict[str, Any]:
        """For a client of aiokafka's, by what the files hold now."""
        if (contents := self._read_files()) != self._contents:
            # Files that are being replaced may be missing or torn for a moment.
            with suppress(BadInput):
                self._options, self._contents = _connection_options(self._settings), contents
                log.info("took up new credentials for Kafka")
        return self._options

    async def keep_renewing(self, client: Any) -> None:
        """Until cancelled. aiokafka has no way to do this, but reads these for each connection."""
        inner = getattr(client, "client", None) or client._client
        while self._files:
            await asyncio.sleep(_RENEWAL_SECONDS)
            options = self.options()
            inner._ssl_context = options.get("ssl_context")
            inner._sasl_plain_password = options.get("sasl_plain_password")


def _connection_options(settings: Settings) -> dict[str, Any]:
    options: dict[str, Any] = {
        "bootstrap_servers": settings.kafka_brokers,
        "client_id": "histvault",
    }
    protocol = "PLAINTEXT"
    if settings.kafka_tls or settings.kafka_ca_file or settings.kafka_cert_file:
        protocol = "SSL"
        try:
            options["ssl_context"] = create_ssl_context(
                cafile=settings.kafka_ca_file or None,
                certfile=settings.kafka_cert_file or None,
                keyfile=settings.kafka_key_file or None,
            )
        except OSError as error:
            raise BadInput(f"Cannot use Kafka's CA, certificate or key file: {error}") from None
    file = settings.kafka_password_file
    password = read_secret(file, "kafka_password_file") if file else settings.kafka_password
    sasl = (settings.kafka_sasl_mechanism, settings.kafka_username, password)
    if any(sasl):
        if not all(sasl):
            raise BadInput("SASL needs kafka_sasl_mechanism, kafka_username and kafka_password.")
        protocol = f"SASL_{protocol}"
        names = ("sasl_mechanism", "sasl_plain_username", "sasl_plain_password")
        options |= dict(zip(names, sasl, strict=True))
    return options | {"security_protocol": protocol}


class _ConnectionErrors(logging.Handler):
    """aiokafka tells why it could not connect only to its log, and a consumer then just waits."""

    def __init__(self) -> None:
        super().__init__()
        self.cause, self.seen_at, self._told_at = "", -float("inf"), -float("inf")

    def emit(self, record: logging.LogRecord) -> None:
        arguments = record.args if isinstance(record.args, tuple) else ()
        error = next((each for each in arguments if isinstance(each, Exception)), None)
        if error is None or "connect" not in str(record.msg).lower():
            return
        self.cause, self.seen_at = str(error) or type(error).__name__, time.monotonic()
        # With TLS 1.3, that is all there is to see of a refused certificate.
        if self.cause.endswith(" closed"):
            self.cause += ", as when a broker refuses the certificate or expects TLS"
        if re.search("SSL|TLS|Authentication", f"{type(error).__name__} {self.cause}"):
            retries.denied["Kafka: signing in"] = self.seen_at + _RECENT_SECONDS
        if self.seen_at - self._told_at > _RECENT_SECONDS:
            self._told_at = self.seen_at
            log.warning("cannot connect to Kafka", cause=self.cause)


_errors, _aiokafka = _ConnectionErrors(), logging.getLogger("aiokafka")
_aiokafka.addHandler(_errors)
_aiokafka.setLevel(logging.ERROR)
_aiokafka.propagate = False


def recent_connection_error() -> str:
    """To be added to a message."""
    is_recent = time.monotonic() - _errors.seen_at < _RECENT_SECONDS
    return f" (the last connection failed with {_errors.cause})" if is_recent else ""
