"""The one way from a pack's bytes to its envelope and histories. Every checksum is checked here."""

from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import msgspec
import zstandard
from google.protobuf.message import DecodeError

from histvault.errors import Damaged, InColdStorage, NewerFormat, NotFound
from histvault.model.record import Position
from histvault.model.runs import RunKey
from histvault.runtime.tasks import off_the_loop, read_ahead
from histvault.storage import growth
from histvault.storage.ledger.inventory import Seal, hash_of_runs
from histvault.storage.packs.format import (
    CHECKSUM_ALGORITHM,
    COMPRESSION,
    ENCODING,
    FORMAT_VERSION,
    MAGIC,
    SKIPPABLE_HEADER,
    SKIPPABLE_MAGIC,
    TRAILER,
    Entry,
    Envelope,
    checksum_of,
)
from histvault.storage.stores import Store
from histvault.temporal.wire import split_fields

_USUAL_ENVELOPE_BYTES = 64 * 1024
_PACKS_AHEAD, _ENVELOPES_AHEAD, _BYTES_AHEAD = 4, 16, 32 * 1024 * 1024
# A damaged frame header must not make us allocate whatever it claims.
_MAX_FRAME_CONTENT_BYTES = 2 * 1024**3

# Where a history lies, and its SHA-256.
Place = tuple[Position, str]


class PackRef(NamedTuple):
    """The place of a pack."""

    store: Store
    name: str
    size: int
    # What it must be, if the ledger has sealed it.
    seal: Seal | None = None


class Altered(Damaged):
    """A pack that can be read, and is not the one that was sealed."""


class Pack:
    """A pack that has been read, whole or only its end. Making one may raise Damaged."""

    def __init__(self, ref: PackRef, data: bytes, envelope: Envelope | None = None) -> None:
        """Whoever has just built the pack can give its envelope."""
        self.ref, self.data = ref, data
        try:
            self.envelope = envelope or msgspec.json.decode(self._envelope_json(), type=Envelope)
        except (zstandard.ZstdError, msgspec.DecodeError) as error:
            raise Damaged(f"The envelope of the pack {ref.name} is damaged: {error}") from None
        self._check_seal()
        for what, found, known in (
            ("format version", self.envelope.archive_format_version, FORMAT_VERSION),
            ("encoding", self.envelope.encoding, ENCODING),
            ("compression", self.envelope.compression, COMPRESSION),
            ("checksum algorithm", self.envelope.checksum_algorithm, CHECKSUM_ALGORITHM),
        ):
            if found != known:
                raise _newer(ref.name, what, found, known)

    def _check_seal(self) -> None:
        seal = self.ref.seal
        if seal and (seal.size, seal.envelope_sha256) != (self.ref.size, self.envelope_sha256):
            raise Altered(f"The pack {self.ref.name} is not the one that the ledger sealed.")

    @cached_property
    def envelope_sha256(self) -> str:
        return checksum_of(self.data[-_envelope_span(self.ref.name, self.data) :])

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Each run's digest, with the checksum of its history."""
        return list(zip(self.digests, (entry.sha256 for entry in self.envelope.runs), strict=True))

    @cached_property
    def seal(self) -> Seal:
        """Of the pack as it is."""
        store, name, size, _ = self.ref
        return Seal(
            store.id,
            name,
            size,
            len(self.envelope.runs),
            self.envelope_sha256,
            hash_of_runs(self.pairs),
            checksum_of(self.data) if len(self.data) == size else "",
            f"{self.envelope.namespace_id} {self.envelope.temporal_server_version}",
        )

    def _envelope_json(self) -> bytes:
        frame = self.data[-_envelope_span(self.ref.name, self.data) :]
        header, content = frame[: SKIPPABLE_HEADER.size], frame[SKIPPABLE_HEADER.size :]
        if header != SKIPPABLE_HEADER.pack(SKIPPABLE_MAGIC, len(content)):
            raise zstandard.ZstdError("it is not where its trailer says")
        return _decompress(content[: -TRAILER.size])

    def require_understood(self) -> None:
        """Call it before writing any of its runs anew. Raises NewerFormat."""
        growth.require_understood(f"The pack {self.ref.name}", self._envelope_json(), self.envelope)

    @cached_property
    def keys(self) -> list[RunKey]:
        return [entry.key_in(self.envelope.namespace) for entry in self.envelope.runs]

    @cached_property
    def digests(self) -> list[str]:
        return [key.digest for key in self.keys]

    def histories(self, entries: Iterable[Entry] | None = None) -> Iterator[bytes | None]:
        """Of all runs, or of these, with None for a damaged one. The pack must be read whole."""
        chosen = self.envelope.runs if entries is None else entries
        return _cut(self.data, 0, ((entry.position, entry.sha256) for entry in chosen))


async def read_pack(ref: PackRef) -> Pack:
    """Raises NotFound and Damaged."""
    data = await ref.store.get(ref.name)
    return Pack(ref._replace(size=len(data)), data)


async def read_sealed(ref: PackRef) -> bytes:
    """The bytes of a sealed pack, all of them checked. Raises NotFound and Damaged."""
    assert ref.seal
    data, sha256 = await ref.store.get(ref.name), ref.seal.sha256

    def is_intact() -> bool:
        if sha256:
            return checksum_of(data) == sha256
        return None not in Pack(ref._replace(size=len(data)), data).histories()

    if not await off_the_loop(is_intact, len(data)):
        raise Damaged(f"The pack {ref.name} in {ref.store.location} is damaged.")
    return data


async def read_envelope(ref: PackRef) -> Pack:
    """Reads only the end of the pack. Raises NotFound and Damaged."""
    tail = await ref.store.get(ref.name, max(0, ref.size - _USUAL_ENVELOPE_BYTES))
    if (span := _envelope_span(ref.name, tail)) > len(tail):
        tail = await ref.store.get(ref.name, max(0, ref.size - span))
    return Pack(ref, tail)


async def read_packs(
    refs: Iterable[PackRef], *, whole: bool, cold: list[PackRef] | None = None
) -> AsyncIterator[tuple[PackRef, Pack | NotFound | Damaged]]:
    """Each pack in turn, or why it cannot be read. The next ones are read meanwhile.

    Packs in cold storage are added to `cold` and passed over. Without that list, they raise.
    """

    async def read(ref: PackRef) -> Pack | NotFound | Damaged | None:
        try:
            return await (read_pack(ref) if whole else read_envelope(ref))
        except (NotFound, Damaged) as error:
            return error
        except InColdStorage:
            if cold is None:
                raise
            cold.append(ref)
            return None

    count = _PACKS_AHEAD if whole else _ENVELOPES_AHEAD
    async for ref, pack in read_ahead(
        refs, read, count, lambda ref: whole * ref.size / _BYTES_AHEAD
    ):
        if pack:
            yield ref, pack


async def read_places(store: Store, name: str, places: Sequence[Place]) -> Iterator[bytes | None]:
    """One range read, for histories in the order of their frames. Raises NotFound."""
    first, last = places[0][0], places[-1][0]
    start = first.frame_offset
    data = await store.get(name, start, last.frame_offset + last.frame_length - start)
    return _cut(data, start, places)


async def read_place(store: Store, name: str, place: Place) -> bytes:
    """Raises NotFound if the pack is gone, and Damaged."""
    histories = await read_places(store, name, [place])
    history = await off_the_loop(lambda: next(histories), place[0].length)
    if history is None:
        raise Damaged(f"Its checksum does not match in the pack {name} of {store.location}.")
    return history


def legible_histories(data: bytes) -> Iterator[bytes]:
    """Those in the intact frames of a pack whose envelope is lost. Nothing vouches for them."""
    start = 0
    while (start := data.find(zstandard.FRAME_HEADER, start)) >= 0:
        try:
            content = _decompress(memoryview(data)[start:])
            items = [list(split_fields(item.content)) for item in split_fields(content)]
        except (zstandard.ZstdError, DecodeError):
            items = []
        yield from (bytes(fields[0].content) for fields in items if len(fields) == 1)
        start += 1


def _cut(data: bytes, data_offset: int, places: Iterable[Place]) -> Iterator[bytes | None]:
    start, content = None, b""
    for position, sha256 in places:
        if position.frame_offset - data_offset != start:
            start = position.frame_offset - data_offset
            try:
                content = _decompress(memoryview(data)[start : start + position.frame_length])
            except zstandard.ZstdError:
                content = b""
        history = content[position.offset : position.offset + position.length]
        yield history if checksum_of(history) == sha256 else None


def _envelope_span(name: str, tail: bytes) -> int:
    """How many bytes at the end of a pack hold its envelope, given at least its last 16."""
    if len(tail) < TRAILER.size or not tail.endswith(MAGIC):
        raise Damaged(f"The pack {name} is cut short, or is not a pack.")
    length, version, _ = TRAILER.unpack(tail[-TRAILER.size :])
    if version > FORMAT_VERSION:
        raise _newer(name, "format version", version, FORMAT_VERSION)
    return int(SKIPPABLE_HEADER.size + length + TRAILER.size)


def _newer(name: str, what: str, found: object, known: object) -> NewerFormat:
    return NewerFormat(
        f"The pack {name} has {what} {found!r}, and this histvault reads only {known!r}. "
        "Upgrade histvault."
    )


def _decompress(frame: bytes | memoryview) -> bytes:
    if not 0 <= zstandard.frame_content_size(frame) <= _MAX_FRAME_CONTENT_BYTES:
        raise zstandard.ZstdError("the frame's size is wrong")
    return zstandard.ZstdDecompressor().decompress(frame)
