"""Where the marks of a chart go. The templates draw them as SVG."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime, timedelta
from typing import NamedTuple

from histvault.enrich.spans import Span, kind_in_words

MAX_SERIES = 5
MAX_TIMELINE_ROWS = 100


class Mark(NamedTuple):
    """A point of a chart, in percent of the drawing, with y from the top."""

    x: float
    y: float
    day: date
    value: float


class Chart(NamedTuple):
    """A few series of daily values, on one scale."""

    first_day: date
    last_day: date
    highest: float
    # The share of the width that one day takes.
    step: float
    series: dict[str, list[Mark]]
    series_left: int
    gaps_are_zero: bool


def chart_of(
    series: Mapping[str, Mapping[date, float]], *, gaps_are_zero: bool = True
) -> Chart | None:
    """The largest series, on one scale. None when there is nothing to draw."""
    largest = sorted(series, key=lambda name: -sum(series[name].values()))[:MAX_SERIES]
    if not (days := [day for name in largest for day in series[name]]):
        return None
    last = max(days)
    first = min(*days, last - timedelta(days=6))
    step = 100 / ((last - first).days + 1)
    highest = max(value for name in largest for value in series[name].values())

    def marks(values: Mapping[date, float]) -> list[Mark]:
        if gaps_are_zero:
            # Only at the edges of each gap, since the line between them is straight.
            edges = (day.toordinal() + by for day in values for by in (-1, 1))
            inside = (n for n in edges if first.toordinal() <= n <= last.toordinal())
            values = dict.fromkeys([first, last, *map(date.fromordinal, inside)], 0.0) | dict(
                values
            )
        return [
            Mark(((day - first).days + 0.5) * step, 100 - 100 * value / (highest or 1), day, value)
            for day, value in sorted(values.items())
        ]

    return Chart(
        first,
        last,
        highest,
        step,
        {name: marks(series[name]) for name in largest},
        len(series) - len(largest),
        gaps_are_zero,
    )


class Bar(NamedTuple):
    """One row of a run's timeline."""

    label: str
    style: str
    start: datetime
    end: datetime
    x: float = 0
    width: float = 0
    event_id: int | None = None


def _waits(spans: Sequence[Span], start: datetime, end: datetime) -> Iterable[Bar]:
    """Stretches of over a hundredth of the run in which nothing was pending."""
    busy_until = start
    for begins, ends in sorted([*((span.start, span.end) for span in spans), (end, end)]):
        if begins - busy_until > max((end - start) / 100, timedelta(milliseconds=50)):
            yield Bar("waiting", "idle", busy_until, begins)
        busy_until = max(busy_until, ends)


def timeline_of(spans: Sequence[Span], start: datetime, end: datetime) -> tuple[list[Bar], int]:
    """The bars by time, and how many were left out: failures are kept first, then the longest."""
    total = max(end - start, timedelta(milliseconds=1))
    bars = list(_waits(spans, start, end))
    for span in spans:
        is_bad = span.status in ("FAILED", "TIMED_OUT")
        if span.kind != "workflowTask" or is_bad or span.end - span.start > total / 10:
            label = (
                span.name if span.kind == "activity" else f"{kind_in_words(span.kind)} {span.name}"
            )
            label += f" ({span.attempts} attempts)" if (span.attempts or 1) > 1 else ""
            style = "bad" if is_bad else span.kind
            bars.append(Bar(label, style, span.start, span.end, event_id=span.first_event_id))
    kept = sorted(bars, key=lambda bar: (bar.style != "bad", bar.start - bar.end))[
        :MAX_TIMELINE_ROWS
    ]
    placed = []
    for bar in sorted(kept, key=lambda bar: bar.start):
        x = min(99.5, max(0, 100 * ((bar.start - start) / total)))
        placed.append(bar._replace(x=x, width=max(0.5, 100 * ((bar.end - start) / total) - x)))
    return placed, len(bars) - len(kept)
