"""From histories to the bytes of a pack."""

import msgspec
import zstandard

from histvault.model.record import Position
from histvault.model.runs import Namespace
from histvault.storage.packs.format import (
    FORMAT_VERSION,
    MAGIC,
    SKIPPABLE_HEADER,
    SKIPPABLE_MAGIC,
    TRAILER,
    Entry,
    Envelope,
    checksum_of,
)
from histvault.temporal.wire import field_header

FRAME_INPUT_BYTES = 256 * 1024
_LEVEL = 6


class PackBuilder:
    """A pack in the making. It holds at most one frame of uncompressed histories."""

    def __init__(self, origin: Namespace) -> None:
        self._origin = origin
        self._compressor = zstandard.ZstdCompressor(_LEVEL, write_checksum=True)
        self._output: list[bytes] = []
        self._output_bytes = 0
        self._input: list[bytes] = []
        self._input_bytes = self._envelope_bytes = 0
        self._unplaced: list[tuple[Entry, int, bytes]] = []
        self._placed: list[Entry] = []

    @property
    def held_bytes(self) -> int:
        return self._output_bytes + self._input_bytes + self._envelope_bytes

    def add(self, entry: Entry, history: bytes) -> None:
        self._envelope_bytes += len(entry.pending)
        if len(history) >= FRAME_INPUT_BYTES:
            self._close_frame()
        # WorkflowExecutions.items[] > WorkflowExecution.history, both field 1.
        inner = field_header(1, len(history))
        header = field_header(1, len(inner) + len(history)) + inner
        self._unplaced.append((entry, self._input_bytes + len(header), history))
        self._input += (header, history)
        self._input_bytes += len(header) + len(history)
        if self._input_bytes >= FRAME_INPUT_BYTES:
            self._close_frame()

    def _close_frame(self) -> None:
        if not self._unplaced:
            return
        frame = self._compressor.compress(b"".join(self._input))
        self._placed += [
            msgspec.structs.replace(
                entry,
                position=Position(self._output_bytes, len(frame), offset, len(history)),
                sha256=checksum_of(history),
            )
            for entry, offset, history in self._unplaced
        ]
        # Copied, because the compressor's result keeps the memory of its worst case.
        self._output.append(bytes(memoryview(frame)))
        self._output_bytes += len(frame)
        self._input, self._input_bytes, self._unplaced = [], 0, []

    def finish(self) -> tuple[Envelope, bytes]:
        self._close_frame()
        envelope = Envelope(
            temporal_server_version=self._origin.server_version,
            namespace=self._origin.name,
            namespace_id=self._origin.id,
            runs=self._placed,
        )
        encoded = self._compressor.compress(msgspec.json.encode(envelope))
        header = SKIPPABLE_HEADER.pack(SKIPPABLE_MAGIC, len(encoded) + TRAILER.size)
        trailer = TRAILER.pack(len(encoded), FORMAT_VERSION, MAGIC)
        frames, self._output = self._output, []
        return envelope, b"".join([*frames, header, encoded, trailer])
