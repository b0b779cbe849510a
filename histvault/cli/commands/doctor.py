"""The command `histvault doctor`."""

from collections import Counter
from typing import TYPE_CHECKING

import click

from histvault.cli import options
from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import out, plural, print_json, printable

if TYPE_CHECKING:
    from histvault.doctor.checks import Check

_ROLES = click.Choice(["archive", "produce", "consume", "serve", "read"], case_sensitive=False)


@command(
    "doctor",
    [
        click.option(
            "--role",
            type=_ROLES,
            help="Whose needs to check: produce where Kafka is set, else archive.",
        )
    ],
    options.NAMESPACES,
    options.TEMPORAL,
    options.KAFKA,
    options.CODEC,
    [options.output_option("text", "json")],
)
async def doctor(call: Invocation, role: str | None) -> int:
    """Check the servers, permissions and settings that a role needs.

    It changes nothing that lasts, and exits 1 if it finds a problem.
    """
    from histvault.doctor import examine
    from histvault.doctor.checks import Checks

    call.prepare_for_work()
    role = role or ("produce" if call.settings.kafka_brokers else "archive")
    checks = Checks(_show if call.output == "text" else lambda _: None)
    await examine(checks, role, call.settings, lambda: call.connection)
    if call.output == "text":
        results = Counter(each.result for each in checks.done)
        unchecked = f", and {results['unchecked']} unchecked" * bool(results["unchecked"])
        out(f"\nThe role {role}: {plural(results['problem'], 'problem')}{unchecked}.")
    else:
        print_json({"role": role, "ok": not checks.has_failed(), "checks": checks.done}, "json")
    return EXIT_FAILED if checks.has_failed() else 0


def _show(check: "Check") -> None:
    result = check.result.upper() if check.result == "problem" else check.result
    detail = check.detail.rstrip(".") + "." if check.remedy else check.detail
    said = f"{detail} {check.remedy}".strip()
    click.echo(printable(f"{result:<9}  {check.subject}, {check.name}{': ' * bool(said)}{said}"))
