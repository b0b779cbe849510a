"""The pack format, byte for byte. docs/format.md describes it."""

import hashlib
import struct
from collections.abc import Iterable, Iterator
from datetime import datetime

import msgspec
import zstandard

from histvault.errors import Damaged, HistvaultError
from histvault.model.record import Position, Rank
from histvault.model.runs import DeclaredAttribute, Json, Namespace, RunKey, Status
from histvault.temporal.wire import field_header

FORMAT_VERSION = 1
FRAME_INPUT_BYTES = 256 * 1024
_LEVEL = 3
_MAGIC = b"HISTVLT\n"
_SKIPPABLE_MAGIC = 0x184D2A5E
_SKIPPABLE_HEADER = struct.Struct("<II")
_TRAILER = struct.Struct("<II8s")
# A damaged frame header must not make us allocate whatever it claims.
_MAX_FRAME_CONTENT_BYTES = 2 * 1024**3


class NewerFormat(HistvaultError):
    pass


class Entry(Json, kw_only=True):
    """One run in an envelope: where it lies, and what its record needs that no event carries."""

    workflow_id: str
    run_id: str
    close_time: datetime
    archived_at: datetime
    position: Position = Position(0, 0, 0, 0)
    sha256: str = ""
    failover_version: int = 0
    incomplete: bool = False
    converted: bool = False
    generation: int = 0
    workflow_type: str | None = None
    status: Status | None = None
    history_size_bytes: int | None = None
    sla_limit_ms: int | None = None
    attributes: dict[str, DeclaredAttribute] = {}
    # Enriching this history once killed a process, so nothing tries that unasked.
    unenriched: bool = False

    def key_in(self, namespace: str) -> RunKey:
        return RunKey(namespace, self.workflow_id, self.run_id)

    def rank_in(self, pack: str) -> Rank:
        whole, fetched = not self.incomplete, not self.converted
        return Rank(self.failover_version, whole, fetched, self.generation, pack)


class Envelope(msgspec.Struct, rename="camel", kw_only=True):
    archive_format_version: int = FORMAT_VERSION
    temporal_server_version: str
    encoding: str = "proto3"
    compression: str = "zstd"
    checksum_algorithm: str = "sha256"
    namespace: str
    namespace_id: str
    runs: list[Entry]

    @property
    def origin(self) -> Namespace:
        return Namespace(self.namespace, self.namespace_id, None, self.temporal_server_version)


def checksum_of(history: bytes) -> str:
    return hashlib.sha256(history).hexdigest()


class PackWriter:
    """Compresses as it goes, so that it holds at most one frame of uncompressed histories."""

    def __init__(self, origin: Namespace) -> None:
        self.envelope = Envelope(
            temporal_server_version=origin.server_version,
            namespace=origin.name,
            namespace_id=origin.id,
            runs=[],
        )
        self._compressor = zstandard.ZstdCompressor(_LEVEL, write_checksum=True)
        self._output: list[bytes] = []
        self._output_bytes = 0
        self._input: list[bytes] = []
        self._input_bytes = 0
        self._unplaced: list[tuple[Entry, int, int]] = []

    @property
    def held_bytes(self) -> int:
        return self._output_bytes + self._input_bytes

    def add(self, entry: Entry, history: bytes) -> None:
        """Sets the entry's checksum now, and its position by the time the pack is finished."""
        if len(history) >= FRAME_INPUT_BYTES:
            self._close_frame()
        # WorkflowExecutions.items[] > WorkflowExecution.history, both field 1.
        inner = field_header(1, len(history))
        header = field_header(1, len(inner) + len(history)) + inner
        entry.sha256 = checksum_of(history)
        self.envelope.runs.append(entry)
        self._unplaced.append((entry, self._input_bytes + len(header), len(history)))
        self._input += (header, history)
        self._input_bytes += len(header) + len(history)
        if self._input_bytes >= FRAME_INPUT_BYTES:
            self._close_frame()

    def _close_frame(self) -> None:
        if not self._unplaced:
            return
        frame = self._compressor.compress(b"".join(self._input))
        for entry, offset, length in self._unplaced:
            entry.position = Position(self._output_bytes, len(frame), offset, length)
        # Copied, because the compressor's result keeps the memory of its worst case.
        self._output.append(bytes(memoryview(frame)))
        self._output_bytes += len(frame)
        self._input, self._input_bytes, self._unplaced = [], 0, []

    def finish(self) -> bytes:
        self._close_frame()
        envelope = self._compressor.compress(msgspec.json.encode(self.envelope))
        header = _SKIPPABLE_HEADER.pack(_SKIPPABLE_MAGIC, len(envelope) + _TRAILER.size)
        trailer = _TRAILER.pack(len(envelope), FORMAT_VERSION, _MAGIC)
        frames, self._output = self._output, []
        return b"".join([*frames, header, envelope, trailer])


def envelope_span(name: str, tail: bytes) -> int:
    """How many bytes at the end of a pack `read_envelope` needs, given at least its last 16."""
    if len(tail) < _TRAILER.size or not tail.endswith(_MAGIC):
        raise Damaged(f"The pack {name} is cut short, or is not a pack.")
    length, version, _ = _TRAILER.unpack(tail[-_TRAILER.size :])
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"The pack {name} has format version {version}, and this histvault reads up to "
            f"version {FORMAT_VERSION}. Upgrade histvault."
        )
    return int(_SKIPPABLE_HEADER.size + length + _TRAILER.size)


def read_envelope(name: str, tail: bytes) -> Envelope:
    frame = tail[-envelope_span(name, tail) :]
    header, content = frame[: _SKIPPABLE_HEADER.size], frame[_SKIPPABLE_HEADER.size :]
    if header != _SKIPPABLE_HEADER.pack(_SKIPPABLE_MAGIC, len(content)):
        raise Damaged(f"The envelope of the pack {name} is not where its trailer says.")
    try:
        return msgspec.json.decode(_decompress(content[: -_TRAILER.size]), type=Envelope)
    except (zstandard.ZstdError, msgspec.DecodeError) as error:
        raise Damaged(f"The envelope of the pack {name} is damaged: {error}") from None


def _decompress(frame: bytes | memoryview) -> bytes:
    if not 0 <= zstandard.frame_content_size(frame) <= _MAX_FRAME_CONTENT_BYTES:
        raise zstandard.ZstdError("the frame's size is wrong")
    return zstandard.ZstdDecompressor().decompress(frame)


def open_frame(frame: bytes | memoryview) -> bytes:
    """A damaged frame opens as nothing, so every history in it fails its checksum."""
    try:
        return _decompress(frame)
    except zstandard.ZstdError:
        return b""


def cut_history(content: bytes, position: Position, sha256: str) -> bytes | None:
    """The history from an opened frame, or None if it is damaged."""
    history = content[position.offset : position.offset + position.length]
    return history if checksum_of(history) == sha256 else None


def read_histories(pack: bytes, entries: Iterable[Entry]) -> Iterator[tuple[Entry, bytes | None]]:
    """Each entry with its history, or with None if that is damaged."""
    start, content = -1, b""
    for entry in entries:
        position = entry.position
        if position.frame_offset != start:
            start = position.frame_offset
            content = open_frame(memoryview(pack)[start : start + position.frame_length])
        yield entry, cut_history(content, position, entry.sha256)
