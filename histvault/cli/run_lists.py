"""Lists of runs that one command prints and another reads."""

import codecs
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from histvault.cli.options import Invocation
from histvault.errors import BadInput

if TYPE_CHECKING:
    from histvault.model.runs import RunKey

RUN_LIST = click.option(
    "--runs",
    "run_list",
    metavar="FILE",
    help="The runs that `grep` or `list` printed with -o jsonl; - is standard input.",
)
NO_WAY_TO_ASK = (
    "With the list on standard input, nobody can be asked. Look at the plan with --dry-run and "
    "add --yes, or save the list in a file."
)
_OTHER_CHOICES = ("query", "workflow_id", "since", "until")


def read_run_list(
    call: Invocation, path: str | None, others: Mapping[str, Any]
) -> "list[RunKey] | None":
    """Each run once, or None without a list. `others` are the command's other options."""
    import msgspec

    from histvault.model.runs import RunKey, canonical_run_id

    class Listed(msgspec.Struct, rename="camel"):
        workflow_id: str
        run_id: str
        namespace: str = ""

    if path is None:
        return None
    if any(others.get(name) for name in _OTHER_CHOICES):
        raise BadInput("--runs names the runs itself, so it takes no filter, period or id.")
    source = "Standard input" if path == "-" else f"The list {path!r}"
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise BadInput(f"{source} cannot be read: {error.strerror}.") from None
    # Windows PowerShell redirects output as UTF-16.
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    where, listed = "", []
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
        if text.lstrip().startswith("["):
            listed = msgspec.json.decode(text, type=list[Listed])
        else:
            for number, line in enumerate(text.split("\n"), 1):
                where = f"line {number}: "
                listed += [msgspec.json.decode(line, type=Listed)] if line.strip() else []
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise BadInput(
            f"{source} is not a list of runs ({where}{error}). Make it with -o jsonl."
        ) from None
    if not listed:
        raise BadInput(f"{source} names no run, so nothing was done.")
    keys = [
        RunKey(each.namespace or call.namespace, each.workflow_id, canonical_run_id(each.run_id))
        for each in listed
    ]
    named = call.own_namespaces if "namespaces" in call.flagged else None
    for key in (key for key in keys if named and key.namespace not in named):
        raise BadInput(f"{source} names the {key}, which -n leaves out.")
    return list(dict.fromkeys(keys))
