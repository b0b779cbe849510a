"""Finding the runs of a pack whose bytes pass a test, at about the speed of decompression."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import zstandard

from histvault.errors import Damaged
from histvault.storage.packs.format import FORMAT_VERSION, SKIPPABLE_MAGIC, TRAILER, checksum_of
from histvault.storage.packs.reader import Pack, PackRef

# Of zstd's frame format, RFC 8878.
_BLOCK_HEADER_BYTES, _CHECKSUM_BYTES, _RLE_BLOCK = 3, 4, 1


class Sifted(NamedTuple):
    """How many runs a pack has, and the numbers of those that pass."""

    runs: int
    # None if it was not needed.
    pack: Pack | None = None
    passing: Sequence[int] = ()


def sift(ref: PackRef, data: bytes, test: Callable[[bytes], bool]) -> Sifted:
    """The test must pass for any bytes of which a part passes. Raises Damaged."""
    decompress, view, seal = zstandard.ZstdDecompressor().decompress, memoryview(data), ref.seal
    try:
        # Decoding the envelope takes longer than all the rest, and a seal can stand in for it.
        if (
            seal
            and seal.sha256 == checksum_of(data)
            and TRAILER.unpack(view[-TRAILER.size :])[1] == FORMAT_VERSION
            and not any(test(decompress(frame)) for frame in _frames(view))
        ):
            return Sifted(seal.runs)
        pack, passing = Pack(ref._replace(size=len(data)), data), []
        positions = enumerate([entry.position for entry in pack.envelope.runs])
        for offset, group in groupby(positions, lambda each: each[1].frame_offset):
            runs = list(group)
            last = runs[-1][1]
            frame = view[offset : offset + last.frame_length]
            if zstandard.frame_content_size(frame) != last.offset + last.length:
                raise zstandard.ZstdError("a frame's size is wrong")
            # This checks the frame's own checksum.
            if test(content := decompress(frame)):
                passing += [n for n, at in runs if test(content[at.offset : at.offset + at.length])]
    except zstandard.ZstdError as error:
        raise Damaged(f"The pack {ref.name} is damaged: {error}") from None
    return Sifted(len(pack.envelope.runs), pack, passing)


def _frames(data: memoryview) -> Iterator[memoryview]:
    """Up to the envelope, whose frame is of another kind."""
    end = 0
    while data[(start := end) : end + 4] == zstandard.FRAME_HEADER:
        end, is_last = start + zstandard.frame_header_size(data[start:]), False
        while not is_last and end < len(data):
            header = int.from_bytes(data[end : end + _BLOCK_HEADER_BYTES], "little")
            is_last, kind, size = bool(header & 1), header >> 1 & 3, header >> 3
            end += _BLOCK_HEADER_BYTES + (1 if kind == _RLE_BLOCK else size)
        end += _CHECKSUM_BYTES * zstandard.get_frame_parameters(data[start:]).has_checksum
        yield data[start:end]
    if data[end : end + 4] != SKIPPABLE_MAGIC.to_bytes(4, "little"):
        raise zstandard.ZstdError("its frames do not lead to its envelope")
