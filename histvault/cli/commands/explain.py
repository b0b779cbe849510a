"""The command `histvault explain`."""

from typing import TYPE_CHECKING

from histvault.cli import options
from histvault.cli.one_run import DECODING, ONE_RUN
from histvault.cli.options import Invocation, command
from histvault.cli.output import Table, out, print_json, printable
from histvault.cli.reading import duration_text, opened_archive

if TYPE_CHECKING:
    from histvault.enrich.explanation import Cause, RunExplanation


@command("explain", ONE_RUN, DECODING, options.OUTPUT)
async def explain(call: Invocation, workflow_id: str, run_id: str | None, decode: bool) -> None:
    """Tell why a run failed, and where its time went."""
    async with opened_archive(call) as archive:
        explanation = await archive.explain(call.namespace, workflow_id, run_id, decode=decode)
    if call.output != "text":
        print_json(explanation, call.output)
        return
    for text in (explanation.summary, *explanation.notes):
        out(printable(text))
    for run in explanation.runs:
        duration = duration_text((run.duration_ms or 0) / 1000)
        relation = f"{run.relation}: " if run.relation else ""
        out()
        out(printable(f"{relation}{run.key}, {duration}"))
        Table("", "", "").add(_rows_of(run))
    if (root := explanation.root_cause) and root.stack_trace:
        out(printable(f"\n{root.stack_trace.rstrip()}", keep_lines=True))
    if explanation.attempts:
        out()
        Table("Attempt", "RunId", "Status", "Reason").add(
            (each.attempt, each.run_id, each.status, each.failure_reason)
            for each in explanation.attempts
        )


def _rows_of(run: "RunExplanation") -> list[tuple[str, str, str]]:
    from histvault.enrich.bounds import shortened
    from histvault.enrich.spans import kind_in_words

    def message(cause: "Cause") -> str:
        return "(encoded)" if cause.encoded else shortened(cause.message, 300)

    rows = [("  cause", each.type, message(each)) for each in run.causes]
    rows += [("  earlier", each.type, message(each)) for each in run.earlier]
    for each in run.setbacks:
        attempt = f" on attempt {each.attempts}" if (each.attempts or 1) > 1 else ""
        why = f"; {each.cause.type}: {message(each.cause)}" if each.cause else ""
        what = f"{kind_in_words(each.kind)} {each.name}"
        rows.append(("  setback", what, f"{each.status}{attempt} at event {each.event_id}{why}"))
    if run.setbacks_left_out:
        rows.append(("  setback", f"{run.setbacks_left_out:,} more", "see `show --failures`"))
    rows += [
        ("  time", kind_in_words(kind), duration_text(ms / 1000) or "")
        for kind, ms in run.time_ms.items()
    ]
    for span in run.longest[:3]:
        took = f"{duration_text(span.duration_ms / 1000)} from event {span.first_event_id}"
        rows.append(("  longest", f"{kind_in_words(span.kind)} {span.name}", took))
    return rows
