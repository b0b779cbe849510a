"""Address, TLS and credentials, found the way the `temporal` CLI finds them."""

import os
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from temporalio.envconfig import ClientConfigProfile
from temporalio.service import TLSConfig

from histvault.errors import BadInput
from histvault.settings import read_secret

MAX_MESSAGE_BYTES = 128 * 1024 * 1024
# histvault's own addition. Unlike a variable, a file can be replaced while a process runs.
API_KEY_FILE = "TEMPORAL_API_KEY_FILE"

# Flags are laid over the variables, so that the SDK resolves all three sources at once.
VARIABLE_OF_FLAG = {
    "address": "TEMPORAL_ADDRESS",
    "profile": "TEMPORAL_PROFILE",
    "config_file": "TEMPORAL_CONFIG_FILE",
    "api_key": "TEMPORAL_API_KEY",
    "tls": "TEMPORAL_TLS",
    "tls_ca_path": "TEMPORAL_TLS_SERVER_CA_CERT_PATH",
    "tls_cert_path": "TEMPORAL_TLS_CLIENT_CERT_PATH",
    "tls_key_path": "TEMPORAL_TLS_CLIENT_KEY_PATH",
    "tls_server_name": "TEMPORAL_TLS_SERVER_NAME",
}
# Names from before profiles, which the CLI still reads.
OLDER_VARIABLES = {
    "TEMPORAL_TLS_CA": "TEMPORAL_TLS_SERVER_CA_CERT_PATH",
    "TEMPORAL_TLS_CERT": "TEMPORAL_TLS_CLIENT_CERT_PATH",
    "TEMPORAL_TLS_KEY": "TEMPORAL_TLS_CLIENT_KEY_PATH",
}


@dataclass(frozen=True)
class Connection:
    """Temporal's address, with the TLS settings and credentials for it."""

    address: str
    namespace: str | None = None
    tls: TLSConfig | None = field(default=None, repr=False)
    metadata: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    # Reads the profile and the files again.
    reload: Callable[[], "Connection"] | None = field(default=None, repr=False, compare=False)

    def renewed(self) -> "Connection":
        """With the certificates and the key that are on disk now, or `self` if none is new."""
        # Files that are being replaced may be missing or torn for a moment.
        with suppress(BadInput):
            new = self.reload() if self.reload else self
            if new.address == self.address and new != self:
                return new
        return self

    def anonymous(self, address: str) -> "Connection":
        """Trusts the same CA, and carries neither the API key nor the client certificate."""
        tls = self.tls and replace(self.tls, client_cert=None, client_private_key=None)
        return Connection(address, tls=tls)

    def open_channel(self) -> grpc.aio.Channel:
        options: list[tuple[str, Any]] = [
            ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
            ("grpc.max_reconnect_backoff_ms", 3000),
            ("grpc.keepalive_time_ms", 30_000),
            ("grpc.lb_policy_name", "round_robin"),
            ("grpc.enable_retries", 0),
            ("grpc.enable_channelz", 0),
        ]
        if not self.tls:
            return grpc.aio.insecure_channel(self.address, options)
        if self.tls.domain:
            options.append(("grpc.ssl_target_name_override", self.tls.domain))
        credentials = grpc.ssl_channel_credentials(
            self.tls.server_root_ca_cert, self.tls.client_private_key, self.tls.client_cert
        )
        return grpc.aio.secure_channel(self.address, credentials, options)


def load_connection(**flags: str | bool | None) -> Connection:
    env = {name: value.strip() for name, value in os.environ.items() if value.strip()}
    env = {new: env[old] for old, new in OLDER_VARIABLES.items() if old in env} | env
    for flag, value in flags.items():
        if value is not None:
            env[VARIABLE_OF_FLAG[flag]] = str(value).lower() if flag == "tls" else str(value)
    return _resolve(env)


def _resolve(env: dict[str, str]) -> Connection:
    file, reload = env.get("TEMPORAL_CONFIG_FILE"), partial(_resolve, env)
    if (key_file := env.get(API_KEY_FILE)) and "TEMPORAL_API_KEY" not in env:
        env = env | {"TEMPORAL_API_KEY": read_secret(key_file, API_KEY_FILE)}
    try:
        profile = ClientConfigProfile.load(
            env.get("TEMPORAL_PROFILE"),
            config_source=Path(file) if file else None,
            override_env_vars=env,
        )
        tls = profile.to_client_connect_config().get("tls")
    except (RuntimeError, OSError) as error:
        raise BadInput(f"Cannot load Temporal's connection settings: {error}") from None
    if isinstance(tls, TLSConfig):
        _check_certificates(tls)
    metadata = {name.lower(): value for name, value in profile.grpc_meta.items()}
    if profile.api_key:
        metadata["authorization"] = f"Bearer {profile.api_key}"
    if not all(text.isascii() and text.isprintable() for text in metadata.values()):
        raise BadInput("Temporal's API key and gRPC headers must be printable ASCII.")
    address = profile.address or "127.0.0.1:7233"
    if address.startswith(("http://", "https://")):
        raise BadInput(f"Temporal's address is host:port, not a URL like {address!r}.")
    return Connection(
        address,
        profile.namespace,
        TLSConfig() if tls is True else tls or None,
        tuple(sorted(metadata.items())),
        reload,
    )


def _check_certificates(tls: TLSConfig) -> None:
    # gRPC reports these mistakes only as a failed connection.
    if bool(tls.client_cert) != bool(tls.client_private_key):
        raise BadInput("Temporal's client certificate and its key must be given together.")
    if tls.server_root_ca_cert:
        try:
            ssl.create_default_context(cadata=tls.server_root_ca_cert.decode("ascii", "ignore"))
        except ssl.SSLError:
            raise BadInput("Temporal's CA file holds no PEM certificate.") from None
