"""Which of two copies of a run is the better one."""

from typing import NamedTuple, Protocol

_REVERSED = bytes(range(255, -1, -1))


class Ending(NamedTuple):
    """How much of a run a copy tells. A later failover wins, and then a whole history."""

    failover_version: int
    whole: bool


class Quality(NamedTuple):
    """The worth of a copy's history. Of equal endings, the one fetched from Temporal wins."""

    ending: Ending
    fetched: bool


class Rank(NamedTuple):
    """The total order among the copies of one run. A record only moves to a higher rank."""

    quality: Quality
    generation: int
    # Higher for an earlier pack name.
    seniority: bytes


class _Copy(Protocol):
    @property
    def failover_version(self) -> int: ...
    @property
    def incomplete(self) -> bool: ...
    @property
    def converted(self) -> bool: ...
    @property
    def generation(self) -> int: ...


def quality_of(copy: _Copy) -> Quality:
    return Quality(Ending(copy.failover_version, not copy.incomplete), not copy.converted)


def rank_of(copy: _Copy, pack: str) -> Rank:
    """A second fetch can have other bytes, and must not displace what a statement vouches for."""
    return Rank(quality_of(copy), copy.generation, pack.encode().translate(_REVERSED))
