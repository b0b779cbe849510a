"""A reference to one entry of the ledger."""

from histvault.model.runs import FrozenJson


class Link(FrozenJson, frozen=True):
    """An entry's number and the SHA-256 of its bytes, which vouches for every entry before it."""

    number: int
    sha256: str


START = Link(0, "")
