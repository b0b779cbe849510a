"""How `histvault --help` groups the commands, and the examples that end each command's help."""

import click

# By task, then by command. An example is what follows `histvault COMMAND`.
TASKS: dict[str, dict[str, list[str]]] = {
    "Set up": {
        "doctor": ["--address localhost:7233 -n shop"],
        "config": ["--config histvault.toml"],
    },
    "Archive": {
        "archive": ["--address localhost:7233 -n shop", "--all-namespaces --follow"],
        "produce": ["--kafka-brokers kafka:9092 -n shop"],
        "consume": ["--kafka-brokers kafka:9092"],
        "import": ["s3://sink/export/ --follow", "-n shop order-7.json"],
        "status": ["-n shop"],
        "retry": ["-n shop"],
        "replay": ["--kafka-brokers kafka:9092 --since 7d"],
    },
    "Find and read runs": {
        "list": ["-n shop -q \"ExecutionStatus = 'Failed'\" --since 7d"],
        "count": ['-n shop -q "GROUP BY WorkflowType, ExecutionStatus"'],
        "grep": ["-n shop -i jane@example.com --since 30d"],
        "fields": ["-n shop"],
        "describe": ["-n shop -w order-7"],
        "show": ["-n shop -w order-7", "-n shop -w order-7 -o json > order-7.json"],
        "explain": ["-n shop -w order-7"],
        "serve": ["--upstream localhost:7233"],
        "mcp": ["--config histvault.toml"],
    },
    "Test and run again": {
        "dump": ["histories -n shop --one-per-path --since 90d"],
        "rerun": ["-n shop -w order-7 --dry-run"],
    },
    "Analyse": {
        "report": ["failures -n shop --since 7d"],
        "sql": ['"SELECT workflow_type, count(*) FROM runs GROUP BY ALL"'],
        "export": ["s3://lake/temporal"],
        "runlog": ["create team"],
    },
    "Check and back up": {
        "reconcile": ["-n shop --dry-run"],
        "verify": ["--sample 5%", "--against statement.json"],
        "attest": ["> statement.json"],
        "copy": ["--to s3://archive-copy --follow"],
        "acknowledge": ['gaps --reason "Outage of 3 March"'],
    },
    "Delete and hold": {
        "erase": ["-n shop -q \"customerId = 'C9'\" --family --receipt receipt.json"],
        "expire": ["--dry-run"],
        "hold": ["add case-7 -n shop -q \"customerId = 'C9'\" --reason Subpoena", "release case-7"],
    },
    "Maintain": {
        "compact": ["--yes"],
        "migrate": ["--to cold --before 90d"],
        "rebuild": ["--store s3://archive-copy --catalog restored.sqlite"],
        "namespace": ["retire staging"],
    },
}
_EXAMPLES = {name: lines for commands in TASKS.values() for name, lines in commands.items()}


def write_commands(group: click.Group, ctx: click.Context, formatter: click.HelpFormatter) -> None:
    """Lists the commands under their tasks, with all summaries starting in one column."""
    width = max(map(len, _EXAMPLES))
    for task, names in TASKS.items():
        commands = {name.ljust(width): group.get_command(ctx, name) for name in names}
        with formatter.section(task):
            formatter.write_dl(
                [(name, each.get_short_help_str()) for name, each in commands.items() if each]
            )


def examples_of(name: str) -> str | None:
    """The end of a command's help."""
    lines = [f"  histvault {name} {example}" for example in _EXAMPLES.get(name, ())]
    # After \b, click leaves the lines unwrapped, so that they can be copied.
    return "\n".join(["\b", "Example:", *lines]) if lines else None
