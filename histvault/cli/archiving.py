"""What the commands that archive runs share."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from histvault.cli import options
from histvault.cli.options import EXIT_FAILED, Invocation
from histvault.cli.output import err, out, print_json
from histvault.errors import needs_extra

if TYPE_CHECKING:
    from histvault.consumers.outcomes import Outcome
    from histvault.kafka import Kafka
    from histvault.storage.ledger.summary import Gap

SCANNING = [*options.NAMESPACES, *options.TEMPORAL]


def kafka_of(call: Invocation) -> "Kafka":
    with needs_extra("kafka"):
        from histvault.kafka import Kafka
    return Kafka(call.settings)


def summarise(call: Invocation, outcomes: "Mapping[Outcome, int]") -> int:
    from histvault.consumers.outcomes import Outcome

    counts = {outcome: outcomes.get(outcome, 0) for outcome in Outcome}
    if call.output == "text":
        shown = {each: count for each, count in counts.items() if count or each is Outcome.ARCHIVED}
        out(", ".join(f"{n:,} {each.name.lower().replace('_', ' ')}" for each, n in shown.items()))
    else:
        print_json(counts, call.output)
    if counts[Outcome.FAILED] or counts[Outcome.LOST]:
        err("Not every run is archived. `histvault status` tells which, and why.")
        return EXIT_FAILED
    return 0


def tell_gaps(gaps: "Sequence[Gap]") -> None:
    for gap in gaps:
        err(str(gap))
    if gaps:
        err("A gap is reported until `histvault acknowledge gaps` has been run.")
