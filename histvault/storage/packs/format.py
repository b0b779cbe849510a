"""The parts of a pack. docs/format.md describes it."""

import hashlib
import struct
from datetime import datetime

import msgspec

from histvault.model.listing import Listed
from histvault.model.rank import Rank, rank_of
from histvault.model.record import Position
from histvault.model.runs import DeclaredAttribute, FrozenJson, Namespace, RunKey, Status

FORMAT_VERSION = 1
MAX_RUNS_PER_PACK = 20_000
MAGIC = b"HISTVLT\n"
SKIPPABLE_MAGIC = 0x184D2A5E
SKIPPABLE_HEADER = struct.Struct("<II")
TRAILER = struct.Struct("<II8s")
ENCODING, COMPRESSION, CHECKSUM_ALGORITHM = "proto3", "zstd", "sha256"


class Entry(FrozenJson, kw_only=True, frozen=True):
    """One run in an envelope: where it lies, and what its record needs that no event carries."""

    workflow_id: str
    run_id: str
    close_time: datetime
    archived_at: datetime
    # These two are known once the entry is in a pack.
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
    # The attributes that only Temporal's index had. None if it was not asked.
    listed: Listed | None = None
    # A DescribeWorkflowExecutionResponse with the work that was pending at the close.
    pending: bytes = msgspec.field(default=b"", name="pendingWork")
    # Enriching this history once killed a process, so nothing tries that unasked.
    unenriched: bool = False

    def key_in(self, namespace: str) -> RunKey:
        return RunKey(namespace, self.workflow_id, self.run_id)

    def rank_in(self, pack: str) -> Rank:
        return rank_of(self, pack)


class Envelope(msgspec.Struct, rename="camel", kw_only=True, frozen=True):
    """The table of contents at the end of a pack."""

    archive_format_version: int = FORMAT_VERSION
    temporal_server_version: str
    encoding: str = ENCODING
    compression: str = COMPRESSION
    checksum_algorithm: str = CHECKSUM_ALGORITHM
    namespace: str
    namespace_id: str
    runs: list[Entry]

    @property
    def origin(self) -> Namespace:
        return Namespace(self.namespace, self.namespace_id, None, self.temporal_server_version)


def checksum_of(history: bytes) -> str:
    return hashlib.sha256(history).hexdigest()
