"""The command `histvault explain`."""

from histvault.cli import options
from histvault.cli.one_run import DECODING, ONE_RUN
from histvault.cli.options import Invocation, command
from histvault.cli.output import Table, out, print_json, printable
from histvault.cli.reading import duration_text, opened_archive


@command("explain", ONE_RUN, DECODING, options.OUTPUT)
async def explain(call: Invocation, workflow_id: str, run_id: str | None, decode: bool) -> None:
    """Tell why a run failed, and where its time went."""
    from histvault.enrich.spans import kind_in_words

    async with opened_archive(call) as archive:
        explanation = await archive.explain(call.namespace, workflow_id, run_id, decode=decode)
    if call.output != "text":
        print_json(explanation, call.output)
        return
    for text in (explanation.summary, *explanation.notes):
        out(printable(text))
    for run in explanation.runs:
        out(
            printable(
                f"\n{run.key}, {duration_text((run.duration_ms or 0) / 1000)}", keep_lines=True
            )
        )
        rows = [
            ("  cause", each.type, "(encoded)" if each.encoded else each.message[:300])
            for each in run.causes
        ]
        rows += [
            ("  time", kind_in_words(kind), duration_text(ms / 1000) or "")
            for kind, ms in run.time_ms.items()
        ]
        rows += [
            (
                "  longest",
                f"{kind_in_words(s.kind)} {s.name}",
                f"{duration_text(s.duration_ms / 1000)} from event {s.first_event_id}",
            )
            for s in run.longest[:3]
        ]
        Table("", "", "").add(rows)
    if (root := explanation.root_cause) and root.stack_trace:
        out(printable(f"\n{root.stack_trace.rstrip()}", keep_lines=True))
    if explanation.attempts:
        out()
        Table("Attempt", "RunId", "Status", "Reason").add(
            (each.attempt, each.run_id, each.status, each.failure_reason)
            for each in explanation.attempts
        )
