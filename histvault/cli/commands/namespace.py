"""The command `histvault namespace`."""

import click

from histvault.cli import options
from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import out, printable
from histvault.cli.plans import agreed


@command(
    "namespace",
    [
        click.argument("action", type=click.Choice(["accept", "retire"])),
        click.argument("name"),
        options.YES,
    ],
    options.PROFILE,
    options.TEMPORAL,
)
async def namespace(call: Invocation, action: str, name: str, yes: bool) -> int:
    """Accept a namespace whose id has changed as the same one, or retire one."""
    from histvault.runtime.audit import AuditLog
    from histvault.storage import namespaces
    from histvault.storage.opening import open_repository
    from histvault.storage.writing import prepare_to_write
    from histvault.temporal.client import Temporal

    call.prepare_for_work()
    async with open_repository(call.settings) as repo:
        await prepare_to_write(repo)
        namespaces.require_known(repo, name)
        audit = AuditLog(call.settings)
        if action == "retire":
            audit.record_command("retire", namespaces=[name])
            await namespaces.retire(repo, name)
            out(
                printable(
                    f"Namespace {name!r} is retired. Its runs stay; a new scan of it ends that."
                )
            )
            return 0
        async with Temporal(call.connection, call.settings) as temporal:
            described = await temporal.namespace(name)
        if described.id != (former := repo.summary.namespace(name).id):
            question = (
                f"Take the namespace {described.id} at {call.connection.address} to be the "
                f"archive's {name!r}, which was {former}? Whoever may read it can then read the "
                "archived runs."
            )
            if not agreed(printable(question), yes):
                return EXIT_FAILED
            audit.record_command(
                "accept",
                namespaces=[name],
                id=described.id,
                formerId=former,
            )
            await namespaces.accept(repo, described)
    out(printable(f"The archive's {name!r} is the namespace with the id {described.id}."))
    return 0
