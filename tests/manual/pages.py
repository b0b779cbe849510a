"""The manual's pages, and the commands that they show."""

import re
import shlex
from itertools import takewhile
from pathlib import Path

import click

from histvault.cli import main

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, *languages):
    return [text for language, text in _BLOCK.findall(page.read_text()) if language in languages]


def prose(page):
    return _BLOCK.sub("", page.read_text())


def parse(line):
    """Raises click's UsageError unless histvault takes these options. It runs nothing."""
    words = shlex.split(line, comments=True)
    _, name, *arguments = takewhile(lambda word: word not in ("|", ">", "&", "&&"), words)
    with click.Context(main) as context:
        main.get_command(context, name).make_context(name, arguments, parent=context)
