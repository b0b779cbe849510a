"""What all commands share: their options, and how they start and fail."""

import os
import sys
from collections.abc import Callable, Collection, Coroutine, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any

import click

from histvault.cli.output import printable
from histvault.errors import BadInput, HistvaultError

if TYPE_CHECKING:
    from histvault.settings import Settings
    from histvault.temporal.connection import Connection

Option = Callable[[Callable[..., Any]], Callable[..., Any]]
EXIT_FAILED, EXIT_BAD_INPUT, EXIT_INTERRUPTED = 1, 2, 130
option = click.option


def _flag(*names: str, help: str) -> Option:
    return option(*names, is_flag=True, default=None, help=help)


def output_option(*formats: str) -> Option:
    choice = click.Choice(formats, case_sensitive=False)
    return option("-o", "--output", type=choice, default="text", help="Output format.")


ARCHIVE = [
    option("--config", metavar="FILE", help="histvault's TOML settings file."),
    option("--data-dir", metavar="DIR", help="Holds store/ and catalog.sqlite by default."),
    option("--store", metavar="DIR|URL", help="A folder, or an s3://, az:// or gs:// URL."),
    option("--catalog", metavar="FILE|URL", help="A SQLite file, or OpenSearch's URL."),
    option("--log-level", metavar="LEVEL", help="debug, info, warning or error."),
]
PROFILE = [
    option("--profile", help="A profile of the temporal CLI."),
    option("--config-file", metavar="FILE", help="The temporal CLI's file of profiles."),
]
NAMESPACES = [
    option("-n", "--namespace", "namespaces", multiple=True, help="Repeat it for several."),
    _flag("-A", "--all-namespaces", help="Every namespace."),
    *PROFILE,
]
TEMPORAL = [
    option("--address", metavar="HOST:PORT", help="Temporal's gRPC address."),
    option("--api-key", help="Temporal API key; turns TLS on."),
    option("--tls/--no-tls", default=None, help="Use TLS to Temporal."),
    option("--tls-ca-path", metavar="FILE", help="CA certificate of Temporal's server."),
    option("--tls-cert-path", metavar="FILE", help="Client certificate, for mTLS."),
    option("--tls-key-path", metavar="FILE", help="Its private key."),
    option("--tls-server-name", help="The name in the server's certificate."),
    option("--max-rps", metavar="N", help="History requests/s per namespace (500; 0 = no limit)."),
]
KAFKA = [
    option("--kafka-brokers", metavar="HOST:PORT,...", help="Kafka's bootstrap servers."),
    option("--kafka-topic", help="The topic of close events."),
]
CODEC = [
    option(
        "--codec-endpoint", metavar="URL", help="A codec server, for readers who ask to decode."
    ),
    option("--codec-auth", help="Its Authorization header."),
]
FILTER = [
    option("-q", "--query", default="", help="A List Filter."),
    option("--since", metavar="TIME|AGE", help="Closed from, as 2026-03-01 or 7d."),
    option("--until", metavar="TIME|AGE", help="Closed before."),
]
SERVICE = [option("--metrics-address", metavar="HOST:PORT", help="Serves health and metrics.")]
OUTPUT = [output_option("text", "json", "jsonl")]
YES = option("-y", "--yes", is_flag=True, help="Do not ask.")
REASON = option("--reason", help="Kept for good, so it should name no person.")
_MAX_REASON_CHARACTERS = 1000
CONFIRMATION = [
    YES,
    option("--dry-run", is_flag=True, help="Print the plan and change nothing."),
]


def run_options(*, required: bool) -> list[Option]:
    return [
        option("-w", "--workflow-id", required=required, help="Workflow id."),
        option("-r", "--run-id", help="Run id."),
    ]


_NEVER_EMPTY = (
    "workflow_id",
    "run_id",
    "namespaces",
    "since",
    "until",
    "location",
    "locations",
    "against",
    "reason",
    "receipt",
    "run_list",
    "accept_rules",
)
_CONNECTION_FLAGS = ("address", "profile", "config_file", "api_key", "tls")


@dataclass
class Invocation:
    """One use of a command: its settings, its connection to Temporal and its output format."""

    settings: "Settings"
    connection_flags: dict[str, Any]
    output: str
    # The settings that were given as flags.
    flagged: Collection[str] = ()

    @cached_property
    def connection(self) -> "Connection":
        from histvault.temporal.connection import load_connection

        return load_connection(**self.connection_flags)

    @cached_property
    def namespaces(self) -> list[str] | None:
        """Those that the user has named anywhere, or None for all."""
        if self.settings.all_namespaces:
            return None
        if self.settings.namespaces:
            return self.own_namespaces
        return [self.temporals_namespace] if self.temporals_namespace else None

    @cached_property
    def temporals_namespace(self) -> str | None:
        """The one that the `temporal` CLI would use, if any is named."""
        # Reading a profile takes the whole SDK, which is slow to load.
        named = os.environ.get("TEMPORAL_NAMESPACE", "").strip() or (
            self._may_have_profile() and self.connection.namespace
        )
        return self.settings.archive_name(named) if named else None

    @property
    def deliberate_namespaces(self) -> list[str] | None:
        """For an erasure or a hold, which only flags can extend beyond one namespace."""
        if "all_namespaces" in self.flagged:
            return None
        if len(names := self.own_namespaces or []) > 1 and "namespaces" not in self.flagged:
            raise BadInput("The settings name several namespaces. Say which with -n, or add -A.")
        return names or [self.temporals_namespace or self.settings.archive_name("default")]

    @property
    def own_namespaces(self) -> list[str] | None:
        """Those that were named for histvault. Upkeep is not narrowed by Temporal's defaults."""
        named = () if self.settings.all_namespaces else self.settings.namespaces
        return list(map(self.settings.archive_name, named)) or None

    def _may_have_profile(self) -> bool:
        import platformdirs

        usual = platformdirs.user_config_path("temporalio", False, roaming=True) / "temporal.toml"
        variables = ("TEMPORAL_PROFILE", "TEMPORAL_CONFIG_FILE")
        return any(
            [*self.connection_flags.values(), *map(os.environ.get, variables), usual.exists()]
        )

    @property
    def namespace(self) -> str:
        """The one namespace that a workflow id is in."""
        if (
            len(names := self.namespaces or [self.settings.archive_name("default")]) > 1
            or self.settings.all_namespaces
        ):
            raise BadInput("A workflow id belongs to one namespace. Name it with -n.")
        return names[0]

    def prepare_for_work(self, *, json_logs: bool = False) -> None:
        """Set the process up for more than a quick read."""
        from histvault.runtime.logs import configure_logs
        from histvault.runtime.tasks import tune_for_bulk_work

        configure_logs(self.settings.log_level, as_json=json_logs)
        tune_for_bulk_work()


Body = Callable[..., Coroutine[Any, Any, int | None]]


def command(name: str, *groups: Sequence[Option]) -> Callable[[Body], click.Command]:
    """Makes a command of a coroutine that takes an Invocation, and may return an exit code."""

    def decorate(body: Body) -> click.Command:
        @wraps(body)
        def run(**flags: Any) -> None:
            import asyncio

            try:
                code = asyncio.run(body(_invocation(flags), **flags))
                sys.stdout.flush()
            except HistvaultError as error:
                click.echo(f"Error: {printable(str(error), keep_lines=True)}", err=True)
                code = EXIT_BAD_INPUT if isinstance(error, BadInput) else EXIT_FAILED
            except (KeyboardInterrupt, asyncio.CancelledError):
                click.echo("Interrupted. Nothing is lost; run it again to go on.", err=True)
                code = EXIT_INTERRUPTED
            sys.exit(code)

        decorated: Callable[..., Any] = run
        for add in reversed([add for group in (*groups, ARCHIVE) for add in group]):
            decorated = add(decorated)
        # Whole, where click would cut it short.
        summary = (body.__doc__ or "").partition("\n")[0]
        return click.command(name, short_help=summary)(decorated)

    return decorate


def _invocation(flags: dict[str, Any]) -> Invocation:
    """Takes the shared options out of `flags`, which leaves the command's own."""
    from histvault.settings import Settings, load_settings

    context = click.get_current_context()
    for parameter in context.command.params:
        name, value = parameter.name, flags.get(parameter.name or "")
        shown = (
            max(parameter.opts, key=len)
            if isinstance(parameter, click.Option)
            else parameter.human_readable_name
        )
        for text in value if isinstance(value, tuple) else [value]:
            if isinstance(text, str) and text.encode(errors="replace").decode() != text:
                raise BadInput(f"{shown} is not valid UTF-8.")
            # An unset shell variable must not widen a command to every run, namespace or file.
            if text == "" and name in _NEVER_EMPTY:
                raise BadInput(f"{shown} is empty.")
    if len(flags.get("reason") or "") > _MAX_REASON_CHARACTERS:
        raise BadInput(f"--reason is over the limit of {_MAX_REASON_CHARACTERS:,} characters.")
    if flags.get("run_id") and not (flags.get("workflow_id") or flags.get("locations")):
        raise BadInput("--run-id needs --workflow-id.")
    for_connection = [name for name in flags if name.startswith(_CONNECTION_FLAGS)]
    connection_flags = {name: flags.pop(name) for name in for_connection}
    config = flags.pop("config")
    for_settings = {name: flags.pop(name) for name in flags.keys() & Settings.__struct_fields__}
    given = {name: value for name, value in for_settings.items() if value not in (None, ())}
    settings = load_settings(config, **given)
    return Invocation(settings, connection_flags, flags.pop("output", "text"), given.keys())
