"""`histvault --help`, and the help of each command."""

import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from histvault.cli import main
from histvault.cli.help import TASKS
from tests.manual.pages import parse

COMMANDS = main.list_commands(click.Context(main))


def test_every_command_is_listed_once_under_its_task():
    listing = CliRunner().invoke(main, ["--help"]).output
    for name in COMMANDS:
        (task,) = (task for task, names in TASKS.items() if name in names)
        assert f"\n  {name} " in listing.partition(f"\n{task}:")[2].partition("\n\n")[0]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_ends_with_examples_that_parse(name):
    examples = CliRunner().invoke(main, [name, "--help"]).output.partition("Example:\n")[2]
    assert examples
    for line in examples.splitlines():
        assert line.split()[:2] == ["histvault", name]
        parse(line)


def test_help_loads_no_slow_library():
    command = [sys.executable, "-X", "importtime", "-m", "histvault", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "click" in loaded
    assert not loaded & {"temporalio", "grpc", "google.protobuf", "rich", "duckdb", "pyarrow"}
