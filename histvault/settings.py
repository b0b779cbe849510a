"""Settings, from flags, HISTVAULT_* variables and one TOML file, in that order of precedence."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import platformdirs
from msgspec import Meta

from histvault.errors import BadInput, suggest

ENV_PREFIX = "HISTVAULT_"
_MAX_FILE_BYTES = 1024 * 1024
_Count = Annotated[int, Meta(ge=1, le=10_000)]
_Port = Annotated[int, Meta(ge=0, le=65535)]
_Rate = Annotated[float, Meta(ge=0, le=1e9)]
_KafkaName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]{1,200}$")]


class RuleSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    """One `[[rules]]` table as it is written. `model.rules.Rule` is what it means."""

    namespace: str | list[str] = "*"
    workflow_type: str | list[str] = "*"
    status: str | list[str] | None = None
    skip: bool = False
    delay: str | None = None
    sla: str | None = None
    keep: str = "forever"
    store: str = "default"


class TokenSettings(msgspec.Struct, frozen=True):
    """One `[[tokens]]` table."""

    name: str
    permissions: list[str]
    token: str = ""
    sha256: str = ""
    # A time or a date, quoted or not.
    expires: Any = None


class RunLogSettings(msgspec.Struct, frozen=True):
    """One `[[run_logs]]` table."""

    name: str
    url: str
    enabled: bool = True
    schema: str = ""
    table: Annotated[str, Meta(min_length=1)] = "workflow_runs"
    children: bool = True
    activities: bool = False
    at_start: bool = False
    at_end: bool = True
    every: str = ""


class FieldSettings(msgspec.Struct, frozen=True):
    """One `[[fields]]` table: a value from a payload that the catalog may hold."""

    name: str
    type: str
    # A JMESPath into an object with the keys `input`, `result` and `memo`.
    path: str


class Settings(msgspec.Struct, frozen=True):
    """All settings. Each field is a TOML key and, in capitals after HISTVAULT_, a variable."""

    # The settings file that was read, if any. It cannot be set in that file.
    config: str = ""
    data_dir: str = ""
    store: str = ""
    catalog: str = ""
    stores: dict[str, str] = {}
    # None leaves the rules that the archive has recorded in force.
    rules: list[RuleSettings] | None = None
    run_logs: list[RunLogSettings] = []
    fields: list[FieldSettings] = []
    cloud_credentials: bool = False
    index_search_attributes: bool = True
    index_failure_messages: bool = True

    namespaces: list[str] = []
    all_namespaces: bool = False
    archive_as: dict[str, str] = {}
    system_workflows: bool = True
    max_rps: _Rate = 500
    max_visibility_rps: _Rate = 4
    # None is 25 on a bucket, where every pack costs a request, and 1 on a folder.
    freshness_seconds: Annotated[float, Meta(ge=1, le=45)] | None = None
    concurrency: _Count = 32
    batch_size: _Count = 500
    max_attempts: _Count = 10
    reconcile_pause_seconds: Annotated[float, Meta(ge=1, le=1e6)] = 300
    compact_pause_seconds: Annotated[float, Meta(ge=1, le=1e6)] = 300

    index: Annotated[str, Meta(pattern=r"^[a-z0-9][a-z0-9._-]{0,199}$")] = "histvault"
    opensearch_shards: _Count = 1
    opensearch_username: str = ""
    opensearch_password: str = ""
    opensearch_ca_file: str = ""
    opensearch_aws_region: str = ""

    kafka_brokers: list[str] = []
    kafka_topic: _KafkaName = "histvault-closed"
    kafka_group: _KafkaName = "histvault"
    kafka_partitions: _Count = 12
    kafka_tls: bool = False
    kafka_ca_file: str = ""
    kafka_cert_file: str = ""
    kafka_key_file: str = ""
    kafka_sasl_mechanism: Literal["", "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = ""
    kafka_username: str = ""
    kafka_password: str = ""
    kafka_password_file: str = ""
    max_dead_letters: Annotated[int, Meta(ge=0)] = 100

    host: str = "127.0.0.1"
    http_port: _Port = 8240
    grpc_port: _Port = 7240
    allowed_hosts: list[str] = []
    allow_other_accounts: bool = False
    serve_cert_file: str = ""
    serve_key_file: str = ""
    upstream: str = ""
    tokens: list[TokenSettings] = []
    oidc_issuer: str = ""
    oidc_audience: str = ""
    oidc_permissions_claim: Annotated[str, Meta(min_length=1)] = "permissions"
    audit_file: str = ""
    codec_endpoint: str = ""
    codec_auth: str = ""

    metrics_address: str = ""
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @property
    def data_path(self) -> Path:
        return Path(self.data_dir or platformdirs.user_data_dir("histvault", appauthor=False))

    @property
    def store_locations(self) -> dict[str, str]:
        return {"default": self.store or str(self.data_path / "store"), **self.stores}

    @property
    def poll_seconds(self) -> float:
        return self.freshness_seconds or (26 if "://" in self.store else 1)

    def archive_name(self, namespace: str) -> str:
        """The name under which a namespace of Temporal's is archived."""
        return self.archive_as.get(namespace, namespace)

    @property
    def catalog_location(self) -> str:
        return self.catalog or str(self.data_path / "catalog.sqlite")


_TYPES = {field.name: field.type for field in msgspec.structs.fields(Settings)}
_TABLES: dict[str, type[msgspec.Struct]] = {
    "rules": RuleSettings,
    "tokens": TokenSettings,
    "run_logs": RunLogSettings,
    "fields": FieldSettings,
}
_TRUTH = {"yes": True, "on": True, "no": False, "off": False}


def load_settings(config: str | Path | None = None, **flags: Any) -> Settings:
    """Raises BadInput, naming the setting and where it was given."""
    here = Path.cwd()
    path = _file_to_read(config)
    values = _from_file(path) if path else {}
    _refuse_unknown_keys(flags, Settings, "the arguments")
    given = {
        name: _convert(name, value, f"--{name.replace('_', '-')}", here)
        for name, value in flags.items()
    }
    for layer in (_from_environment(here), given):
        values |= ({"all_namespaces": False} if "namespaces" in layer else {}) | layer
    values |= _temporals_codec(values)
    values["config"] = str(path or "")
    settings = Settings(**values)
    if "default" in settings.stores:
        raise BadInput("[stores] cannot name a store 'default': that is the setting `store`.")
    if len({entry.name for entry in settings.run_logs}) < len(settings.run_logs):
        raise BadInput("Two [[run_logs]] entries have the same name.")
    names = list(settings.archive_as.values())
    if not all(names) or len({*names, *settings.archive_as}) < 2 * len(names):
        raise BadInput("Each name that archive_as gives must be new, and given only once.")
    return settings


def origins(settings: Settings, flagged: Collection[str]) -> dict[str, str]:
    """Where each setting that is not at its default was given: a flag, a variable or the file."""
    in_file = _from_file(Path(settings.config)) if settings.config else {}
    in_variables = _from_environment(Path.cwd())
    if settings.config and str(_file_to_read(None)) != settings.config:
        flagged = [*flagged, "config"]
    given = in_file | in_variables | {name: getattr(settings, name) for name in flagged}
    return {
        **dict.fromkeys(in_file, settings.config),
        **{name: f"{ENV_PREFIX}{name.upper()}" for name in in_variables},
        **dict.fromkeys(flagged, "flag"),
        **{name: f"TEMPORAL_{name.upper()}" for name in _temporals_codec(given)},
    }


def _temporals_codec(given: Mapping[str, Any]) -> dict[str, str]:
    """The `temporal` CLI's codec server, unless another is named, which must not get its secret."""
    names = [name for name in ("codec_endpoint", "codec_auth") if name not in given]
    found = {name: os.environ.get(f"TEMPORAL_{name.upper()}", "").strip() for name in names}
    return {k: v for k, v in found.items() if v} if found.get("codec_endpoint") else {}


def _file_to_read(config: str | Path | None) -> Path | None:
    named = config or os.environ.get(f"{ENV_PREFIX}CONFIG")
    usual = platformdirs.user_config_path("histvault", appauthor=False) / "config.toml"
    path = _with_home(named or usual).absolute()
    return path if named or path.exists() else None


def _from_file(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise BadInput(f"The settings file {path} is over the limit of 1 MiB.")
        table = msgspec.toml.decode(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise BadInput(f"The settings file {path} is not UTF-8. Save it as UTF-8.") from None
    except (OSError, msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"Cannot read the settings file {path}: {error}") from None
    _refuse_unknown_keys(table, Settings, str(path))
    return {
        name: _convert(name, value, f"`{name}` in {path}", path.parent)
        for name, value in table.items()
    }


def _refuse_unknown_keys(table: Mapping[str, Any], kind: type[msgspec.Struct], where: str) -> None:
    for key in table.keys() - set(kind.__struct_fields__):
        if key in _TYPES:
            raise BadInput(f"{key!r} in {where} belongs at the top, above the first [table].")
        raise BadInput(f"Unknown key {key!r} in {where}.{suggest(key, kind.__struct_fields__)}")


def _from_environment(here: Path) -> dict[str, Any]:
    known = {f"{ENV_PREFIX}{name.upper()}": name for name in _TYPES}
    values = {}
    for variable, value in os.environ.items():
        if variable in known and value.strip():
            values[known[variable]] = _convert(known[variable], value, variable, here)
        elif variable.startswith(ENV_PREFIX) and variable not in known:
            _refuse_near_miss(variable, known)
    return values


def _refuse_near_miss(variable: str, known: Mapping[str, str]) -> None:
    # Others may be no mistake: Kubernetes adds variables named after each Service.
    if suggest(variable.removeprefix(ENV_PREFIX), known.values(), cutoff=0.8):
        raise BadInput(f"Unknown variable {variable}.{suggest(variable, known)}")


def _convert(name: str, value: Any, where: str, base: Path) -> Any:
    kind = _TYPES[name]
    if isinstance(value, str) and not name.endswith("password"):
        value = value.strip()
        if kind is bool:
            value = _TRUTH.get(value.lower(), value)
        elif name in _TABLES or name in ("stores", "archive_as"):
            value = _from_json(value, where)
        elif name == "log_level":
            value = value.lower()
        elif name == "kafka_sasl_mechanism":
            value = value.upper()
    if kind == list[str] and isinstance(value, str | tuple):
        joined = value if isinstance(value, str) else ",".join(value)
        value = [item.strip() for item in joined.split(",") if item.strip()]
    for number, table in enumerate(value if name in _TABLES and isinstance(value, list) else (), 1):
        if isinstance(table, dict):
            _refuse_unknown_keys(
                table, _TABLES[name], f"{name.removesuffix('s')} {number} of {where}"
            )
    try:
        value = msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise BadInput(f"{where} cannot be used: {error}") from None
    if name == "stores":
        return {store: locate(location, base) for store, location in value.items()}
    if (
        value
        and value != "-"
        and (name in ("store", "catalog") or name.endswith(("_dir", "_file")))
    ):
        return locate(value, base)
    return value


def _from_json(text: str, where: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        raise BadInput(f"{where} must be a TOML table or, in a variable, JSON.") from None


def read_secret(path: str, setting: str) -> str:
    """The one line of a file that holds a password or a key."""
    try:
        with _with_home(path).open(encoding="utf-8-sig") as file:
            lines = file.read(_MAX_FILE_BYTES).strip().splitlines()
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise BadInput(f"Cannot read {path}, which {setting} names: {cause}.") from None
    if len(lines) != 1:
        raise BadInput(f"{path}, which {setting} names, must hold one line and nothing else.")
    return lines[0]


def locate(location: str, base: Path) -> str:
    """A URL as it is, or a path made absolute."""
    if "://" in location:
        return location
    if re.fullmatch(r"[\w.-]+:\d+/?|(s3|gs|az|https?):.*", location):
        raise BadInput(f"{location!r} is neither a path nor a URL such as http://… or s3://….")
    return str(base / _with_home(location))


def _with_home(path: str | Path) -> Path:
    """As a shell does, this leaves a ~name that is no user's as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
