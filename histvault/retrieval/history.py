"""An archived history in memory: its bytes, and its events by position without parsing them all."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TypeVar

from google.protobuf.message import DecodeError
from temporalio.api.history.v1 import HistoryEvent

from histvault.enrich.events import Events, ids_and_types
from histvault.enrich.failures import MAYBE_TROUBLE_EVENT_TYPES, TROUBLE_EVENT_TYPES, is_trouble
from histvault.enrich.spans import Span, spans_of
from histvault.errors import HistvaultError
from histvault.runtime.tasks import off_the_loop
from histvault.temporal.wire import field_offsets, parse, split_fields

T = TypeVar("T")


class Unparsable(HistvaultError):
    """A stored history that cannot be parsed as events."""

    def __init__(self, cause: object) -> None:
        super().__init__(
            f"This history cannot be parsed: {cause}. Its exact bytes are available as protobuf."
        )


class StoredHistory:
    """An archived history in memory, whose events are parsed only when they are asked for."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._spans: list[Span] | None = None

    @cached_property
    def _offsets(self) -> Sequence[int]:
        try:
            return field_offsets(self.data)
        except DecodeError as error:
            raise Unparsable(error) from None

    @cached_property
    def _ids_and_types(self) -> tuple[Sequence[int], Sequence[int]]:
        try:
            return ids_and_types(self.data)
        except DecodeError as error:
            raise Unparsable(error) from None

    def __len__(self) -> int:
        return len(self._offsets) - 1

    async def compute(self, work: Callable[[], T]) -> T:
        """Runs work on this history where it cannot stall other requests."""
        return await off_the_loop(work, len(self.data))

    def select(
        self,
        first_id: int | None = None,
        last_id: int | None = None,
        last: int | None = None,
        failures_only: bool = False,
    ) -> Sequence[int]:
        """The positions of the events within these ids, and of those only the `last` so many."""
        chosen: Sequence[int] = range(len(self))
        if first_id or last_id or failures_only:
            ids, types = self._ids_and_types
            chosen = range(bisect_left(ids, first_id or 0), bisect_right(ids, last_id or 2**63))
            if failures_only:
                chosen = [
                    each
                    for each in chosen
                    if types[each] in TROUBLE_EVENT_TYPES
                    or (
                        types[each] in MAYBE_TROUBLE_EVENT_TYPES
                        and is_trouble(next(self.events([each])))
                    )
                ]
        return chosen[-last:] if last else chosen

    def size_at(self, position: int) -> int:
        return self._offsets[position + 1] - self._offsets[position]

    def encoded(self, positions: Iterable[int]) -> bytes:
        """These events as a History message, byte for byte as Temporal sent them."""
        offsets = self._offsets
        if isinstance(positions, range) and positions.step == 1:
            return (
                self.data[offsets[positions.start] : offsets[positions.stop]] if positions else b""
            )
        return b"".join([self.data[offsets[each] : offsets[each + 1]] for each in positions])

    def events(self, positions: Iterable[int]) -> Iterator[HistoryEvent]:
        """One at a time, so that a long history is never held parsed."""
        try:
            for field in split_fields(self.encoded(positions)):
                yield parse(HistoryEvent, field.content)
        except DecodeError as error:
            raise Unparsable(error) from None

    def chunks(self, positions: Sequence[int], events: int, size: int) -> Iterator[Sequence[int]]:
        """Runs of positions with at most so many events and, unless one is larger, bytes."""
        start = total = 0
        for index, position in enumerate(positions):
            total += self.size_at(position)
            if index > start and (index - start >= events or total > size):
                yield positions[start:index]
                start, total = index, self.size_at(position)
        if positions:
            yield positions[start:]

    def spans(self, events: Events | None = None) -> list[Span]:
        """Kept, because each page of a run's events shows its timeline."""
        if self._spans is None:
            self._spans = spans_of(events or self.parsed())
        return self._spans

    def parsed(self) -> Events:
        try:
            events = Events(self.data)
        except DecodeError as error:
            raise Unparsable(error) from None
        if not events.all:
            raise Unparsable("it has no events")
        return events
