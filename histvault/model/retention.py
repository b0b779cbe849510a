"""How long Temporal keeps a namespace's closed runs, given that this can change."""

from datetime import datetime, timedelta
from typing import Self

from histvault.model.runs import FrozenJson
from histvault.model.times import EPOCH

# Temporal's servers take a moment to learn of a change.
_SPREADING_TIME = timedelta(minutes=1)


class Period(FrozenJson, frozen=True):
    """An earlier retention, which may apply to the runs that closed before `until`."""

    seconds: float
    until: datetime


class Retention(FrozenJson, frozen=True):
    """A namespace's retention, with the shorter ones that it had before.

    Temporal fixes a run's deletion when the run closes, so raising retention saves no closed run.
    """

    seconds: float | None = None
    earlier: tuple[Period, ...] = ()

    def changed_to(self, seconds: float | None, seen_at: datetime) -> Self:
        if not seconds or seconds == self.seconds:
            return self
        ended = [Period(self.seconds, seen_at + _SPREADING_TIME)] if self.seconds else []
        shorter = (period for period in (*self.earlier, *ended) if period.seconds < seconds)
        return type(self)(seconds, tuple(shorter))

    def shortest_for(self, close_time: datetime) -> timedelta | None:
        """The shortest retention that can apply to a run which closed then."""
        earlier = [period.seconds for period in self.earlier if close_time < period.until]
        return timedelta(seconds=min([self.seconds, *earlier])) if self.seconds else None

    def horizon(self, now: datetime, share: float = 1) -> datetime:
        """The close time before which runs may have used this share of their retention."""
        if not self.seconds:
            return EPOCH
        periods = (Period(self.seconds, now), *self.earlier)
        ends = (min(now - timedelta(seconds=each.seconds * share), each.until) for each in periods)
        return max(EPOCH, *ends)
