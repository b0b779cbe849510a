"""The command `histvault config`."""

import os
import re
from collections.abc import Iterator
from typing import Any

from histvault.cli import options
from histvault.cli.options import Invocation, command
from histvault.cli.output import Table, encode_json, print_items

_MASK = "***"
_SECRET_KEYS = ("opensearch_password", "kafka_password", "codec_auth", "token", "sha256")
# The password of a URL, which may hold anything, and options whose names suggest a secret.
_IN_URL = re.compile(r"(://[^/:@]*:).*?(@[^@]*?(?:,\s*https?(?=://)|$))")
_IN_OPTION = re.compile(
    r"(?i)([?&;][\w-]*(?:pass|pwd|secret|token|sig|connect|api.?key)[\w-]*=)[^&]*"
)


@command(
    "config", options.NAMESPACES, options.TEMPORAL, options.KAFKA, options.CODEC, options.OUTPUT
)
async def config(call: Invocation) -> None:
    """Print each setting with where it came from, and with secrets masked."""
    import msgspec

    from histvault.settings import origins
    from histvault.storage.opening import check_rules_and_fields

    settings, given = call.settings, origins(call.settings, call.flagged)
    values = msgspec.to_builtins(settings) | {
        "data_dir": str(settings.data_path),
        "store": settings.store_locations["default"],
        "catalog": settings.catalog_location,
        "freshness_seconds": settings.poll_seconds,
    }
    rows = [
        (name, _masked(name, value), given.get(name, "default")) for name, value in values.items()
    ]
    rows += _of_temporal(call)
    if call.output != "text":
        print_items(({"name": n, "value": v, "from": f} for n, v, f in rows), call.output)
    else:
        Table("Setting", "From", "Value").add(
            (
                name,
                origin,
                value if isinstance(value, str) else encode_json(value, "jsonl").decode(),
            )
            for name, value, origin in rows
        )
    # Last, so that the reader sees where a bad one came from.
    check_rules_and_fields(settings)


def _masked(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _masked(key, each) for key, each in value.items()}
    if isinstance(value, list):
        return [_masked(name, each) for each in value]
    if not (value and isinstance(value, str)):
        return value
    if name in _SECRET_KEYS:
        return _MASK
    return _IN_OPTION.sub(rf"\1{_MASK}", _IN_URL.sub(rf"\1{_MASK}\2", value))


def _of_temporal(call: Invocation) -> Iterator[tuple[str, Any, str]]:
    from histvault.temporal.connection import API_KEY_FILE, OLDER_VARIABLES, VARIABLE_OF_FLAG

    def origin(flag: str, is_set: bool, *others: str) -> str:
        variable = VARIABLE_OF_FLAG.get(flag, f"TEMPORAL_{flag.upper()}")
        older = [old for old, new in OLDER_VARIABLES.items() if new == variable]
        found = (name for name in (variable, *older, *others) if os.environ.get(name, "").strip())
        if call.connection_flags.get(flag) is not None:
            return "flag"
        return next(found, "profile" if is_set else "default")

    connection = call.connection
    tls, has_key = connection.tls, "authorization" in dict(connection.metadata)
    address, namespace = connection.address, connection.namespace
    yield "temporal.address", address, origin("address", address != "127.0.0.1:7233")
    yield "temporal.namespace", namespace or "default", origin("namespace", bool(namespace))
    yield "temporal.api_key", _MASK * has_key, origin("api_key", has_key, API_KEY_FILE)
    yield (
        "temporal.tls",
        bool(tls),
        origin("tls", bool(tls)).replace("profile", "profile, key or files"),
    )
    for flag, value in (
        ("tls_ca_path", tls and tls.server_root_ca_cert),
        ("tls_cert_path", tls and tls.client_cert),
        ("tls_key_path", tls and tls.client_private_key),
        ("tls_server_name", tls and tls.domain),
    ):
        where = origin(flag, bool(value))
        given = call.connection_flags.get(flag) or os.environ.get(where)
        yield (
            f"temporal.{flag}",
            given or (value if isinstance(value, str) else "set" * bool(value)),
            where,
        )
