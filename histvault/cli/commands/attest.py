"""The command `histvault attest`."""

from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import err, print_json, progress


@command("attest")
async def attest(call: Invocation) -> int:
    """Print a dated statement of what the archive holds, to keep somewhere else."""
    from histvault.storage.opening import open_repository
    from histvault.storage.upkeep import statements
    from histvault.storage.writing import seal_if_allowed

    call.prepare_for_work()
    async with open_repository(call.settings) as repo:
        await seal_if_allowed(repo)
        with progress("runs") as advance:
            statement = await statements.attest(repo, advance)
    print_json(statement, "json")
    if statement.unsealed_packs:
        err(
            "The statement leaves out the newest runs, in packs that are not sealed yet: "
            f"{statement.unsealed_packs:,}."
        )
    for damage in statement.damage:
        err(f"Error: {damage}")
    return EXIT_FAILED if statement.damage else 0
