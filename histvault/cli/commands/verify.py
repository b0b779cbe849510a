"""The command `histvault verify`."""

from typing import TYPE_CHECKING, Any

import click

from histvault.cli import options
from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import Table, err, out, plural, print_json, printable, progress
from histvault.cli.repairing import REPAIRING, print_problems, repairing
from histvault.errors import BadInput

if TYPE_CHECKING:
    from histvault.storage.inspection import Inspection
    from histvault.storage.upkeep.comparison import Comparison
    from histvault.storage.upkeep.statements import Statement

_MAX_STATEMENT_BYTES = 1024**3


def _share(text: str) -> float:
    number = text.strip().replace(",", ".")
    try:
        share = float(number[:-1]) / 100 if number.endswith("%") else float(number)
    except ValueError:
        share = 0
    if not 0 < share <= 1:
        raise BadInput(f"--sample is a share such as 5% or 0.05, not {text!r}.")
    return share


def _read_statement(path: str) -> "Statement":
    from histvault.storage.upkeep.statements import decode_statement

    try:
        with click.open_file(path, "rb") as file:
            data = file.read(_MAX_STATEMENT_BYTES)
    except OSError as error:
        raise BadInput(f"Cannot read the statement: {error}") from None
    return decode_statement(data, path)


@command(
    "verify",
    [
        click.option("--sample", default="1", metavar="SHARE", help="Check this share, as 5%."),
        click.option("--against", metavar="FILE", help="A statement of `histvault attest`."),
        click.option("--repair", is_flag=True, help="Mend from another copy, or from Temporal."),
    ],
    REPAIRING,
    options.PROFILE,
    options.OUTPUT,
)
async def verify(
    call: Invocation, sample: str, against: str | None, repair: bool, locations: tuple[str, ...]
) -> int:
    """Check every checksum, and that ledger, store and catalog agree."""
    from histvault.storage.inspection import verified
    from histvault.storage.upkeep.comparison import compare

    call.prepare_for_work()
    share, statement = _share(sample), _read_statement(against) if against else None
    if locations and not repair:
        raise BadInput("--from needs --repair.")
    if statement and share < 1:
        raise BadInput("--against checks every run, so it cannot go with --sample.")
    with progress("packs") as advance:
        opening = (
            repairing(call, locations, share, advance)
            if repair
            else verified(call.settings, share, advance)
        )
        async with opening as found:
            compared = await compare(found.repo, statement) if statement else None
    if call.output == "text":
        _print_text(found, compared, repair)
    else:
        print_json(_as_json(found) | ({"statement": compared} if compared else {}), call.output)
    for advice in found.advice:
        err(advice)
    if found.problems:
        err(
            "What cannot be mended is reported until `histvault acknowledge damage` has been run."
            if repair
            else "`histvault verify --repair` mends what it can."
        )
    if cold := found.checked.cold:
        err(
            f"Error: {plural(len(cold), 'pack')} in cold storage could not be checked, such as "
            f"{cold[0].name}. Their runs cannot be read until they are restored."
        )
    return EXIT_FAILED if found.problems or cold or (compared and compared.differences) else 0


def _print_text(found: "Inspection", compared: "Comparison | None", repair: bool) -> None:
    print_problems(found.problems)
    mended = f", {found.repaired:,} repaired" if repair else ""
    out(
        f"{plural(found.checked.packs, 'pack')} with {plural(found.checked.copies, 'run')} checked"
        f"{mended}, {plural(len(found.problems), 'problem')}"
    )
    if not compared:
        return
    if compared.removed:
        Table("Namespace", "Day", "Runs", "Cause", "Time", "Digest").add(
            (run.namespace, run.day, run.runs, run.cause, run.time, run.digest)
            for run in compared.removed
        )
    for difference in compared.differences:
        out(printable(difference))
    out(
        f"Against the statement: {plural(compared.unchanged, 'run')} with the same checksum, "
        f"{sum(each.runs for each in compared.removed):,} erased or expired, "
        f"{plural(len(compared.differences), 'difference')}"
    )


def _as_json(found: "Inspection") -> dict[str, Any]:
    problems = [
        {
            "fault": each.fault,
            "store": each.store.id,
            "pack": each.name,
            "runCount": each.damage.runs,
            "runs": [
                dict(zip(("namespace", "workflowId", "runId"), key, strict=True))
                for key in each.runs
            ],
        }
        for each in found.problems
    ]
    figures = {
        "packs": found.checked.packs,
        "runs": found.checked.copies,
        "bytes": found.checked.bytes,
        **({"coldPacks": [ref.name for ref in cold]} if (cold := found.checked.cold) else {}),
    }
    return {**figures, "repaired": found.repaired, "problems": problems}
