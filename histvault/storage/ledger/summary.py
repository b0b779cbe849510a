"""The small part of what the ledger says, which every process reads when it opens the archive."""

import hashlib
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal, Self

import msgspec

from histvault.model.retention import Retention
from histvault.model.runs import FrozenJson
from histvault.model.times import rfc3339, whole_second
from histvault.settings import RuleSettings, Settings
from histvault.storage import layout


class NamespaceState(FrozenJson, frozen=True):
    """What the archive knows of one namespace."""

    id: str = ""
    # Temporal's name for it, if that is another.
    temporal_name: str = ""
    # The clusters in which it has been seen. A global namespace has several.
    cluster_ids: tuple[str, ...] = ()
    retention: Retention = Retention()
    first_scan_at: datetime | None = None
    # Runs that closed earlier may have been deleted before the first scan reached them.
    covered_from: datetime | None = None
    # The id of another namespace that has taken its name in its own cluster.
    successor_id: str = ""
    retired: bool = False


class Gap(FrozenJson, frozen=True):
    """Close times of a namespace for which runs may be missing, with no record to say which."""

    namespace: str
    start: datetime
    end: datetime
    # Retention passed before a scan; lost runs' records went with a catalog; a pack was destroyed;
    # Temporal fails to list the runs.
    cause: Literal["retention", "lost", "damage", "unlisted"]
    found_at: datetime
    # Where their number is known.
    runs: int | None = None
    acknowledged_at: datetime | None = None
    reason: str = ""

    def __str__(self) -> str:
        is_thin = self.cause == "unlisted"
        start, end = (rfc3339(t if is_thin else whole_second(t)) for t in (self.start, self.end))
        what = {
            "retention": "Temporal may have deleted runs that closed then before a scan saw them",
            "lost": f"Temporal deleted {self.runs} of its runs before they were archived",
            "damage": f"up to {self.runs} of its runs were in a pack that could not be mended",
            "unlisted": f"Temporal fails to list the {self.runs} of its runs that closed then",
        }
        return f"Namespace {self.namespace!r} has a gap from {start} to {end}: {what[self.cause]}."


class HoldSeal(FrozenJson, frozen=True):
    """A legal hold. What it matches, and why, is in the object that has this hash."""

    sha256: str
    # Empty for all.
    namespaces: tuple[str, ...]
    placed_at: datetime

    def applies_to(self, namespace: str) -> bool:
        return not self.namespaces or namespace in self.namespaces


class Fault(StrEnum):
    """A kind of problem that verification finds."""

    DAMAGED = "damaged"
    DAMAGED_SPARE = "damagedSpareCopy"
    MISSING_PACK = "missingPack"
    ALTERED_PACK = "alteredPack"
    UNREADABLE_PACK = "unreadablePack"
    UNREACHABLE = "recordWithoutCopy"
    UNINDEXED = "copyWithoutRecord"
    NOT_ERASED = "erasedRunStillStored"
    SET_ASIDE = "packSetAside"
    TOMBSTONE = "damagedTombstone"
    UNRECORDED_ERASURE = "erasureWithoutEntry"
    HOLD = "damagedHold"
    MARKER = "damagedMarker"
    LEDGER = "damagedEntry"
    LEDGER_CUT = "ledgerCutShort"


_EXPLANATION = {
    Fault.DAMAGED: "the checksums of its runs do not match",
    Fault.DAMAGED_SPARE: "spare copies in it are damaged",
    Fault.MISSING_PACK: "it is missing",
    Fault.ALTERED_PACK: "it is not the pack that the ledger sealed",
    Fault.UNREADABLE_PACK: "its envelope cannot be read",
    Fault.UNREACHABLE: "the catalog points here for runs that cannot be read",
    Fault.UNINDEXED: "the catalog lacks its runs, or has them wrong",
    Fault.NOT_ERASED: "it still holds erased runs",
    Fault.SET_ASIDE: "it was set aside as unreadable, and may hold runs that the archive lacks",
    Fault.TOMBSTONE: "this tombstone is missing or damaged",
    Fault.UNRECORDED_ERASURE: "runs were erased, but the ledger has no entry for that",
    Fault.HOLD: "this hold is missing or damaged",
    Fault.MARKER: "it is older than the ledger",
    Fault.LEDGER: "this entry of the ledger is missing or damaged",
    Fault.LEDGER_CUT: "the ledger has lost entries, so the store may be an old or partial backup",
}
# The pack's own word on its runs cannot be had or trusted.
PACK_IS_UNUSABLE = (Fault.MISSING_PACK, Fault.ALTERED_PACK, Fault.UNREADABLE_PACK)


class Damage(FrozenJson, frozen=True):
    """One fault of one stored object."""

    fault: Fault
    store: str
    name: str
    # How many runs it affects, if that is known.
    runs: int = 0

    def __str__(self) -> str:
        text = f"{self.name} in the store {self.store!r}: {_EXPLANATION[self.fault]}"
        if not (self.runs and layout.is_pack(self.name)):
            return f"{text}."
        namespace, day = layout.namespace_of(self.name), layout.date_of(self.name)
        runs = f"{self.runs:,} run{'s' * (self.runs != 1)}"
        return f"{text}. This affects {runs} of namespace {namespace!r} that closed on {day}."


class Summary(FrozenJson, frozen=True):
    """All that the ledger says, but for the lists that grow with the archive."""

    archive_id: str = ""
    # The one catalog that serves the archive.
    catalog_id: str = ""
    # The store in which entries are decided. The others hold copies of them.
    home: str = ""
    # By id. A store is joining until the packs that it came with are sealed.
    stores: dict[str, Literal["joining", "joined", "retired"]] = {}
    namespaces: dict[str, NamespaceState] = {}
    rules: list[RuleSettings] = []
    # The SHA-256 of the path of each settings file that has stated these rules.
    rule_files: tuple[str, ...] = ()
    # The `keeping_id` of the rules under which someone has agreed to expire runs.
    accepted_rules: str = ""
    # By namespace: the latest time as of which runs have expired under those rules.
    expired_as_of: dict[str, datetime] = {}
    holds: dict[str, HoldSeal] = {}
    gaps: tuple[Gap, ...] = ()
    damage: tuple[Damage, ...] = ()
    # The entry that restated the whole inventory, after damage to earlier ones was acknowledged.
    restated_at: int = 0

    def having(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)

    def namespace(self, name: str) -> NamespaceState:
        return self.namespaces.get(name) or NamespaceState()

    def with_namespace(self, name: str, **changes: Any) -> Self:
        state = msgspec.structs.replace(self.namespace(name), **changes)
        return self.having(namespaces=self.namespaces | {name: state})

    def with_damage(self, *found: Damage) -> Self:
        return self.having(damage=tuple(dict.fromkeys((*self.damage, *found))))

    @property
    def live_namespaces(self) -> list[str]:
        """Those from which more runs can arrive."""
        return [name for name, state in self.namespaces.items() if state.id and not state.retired]

    def open_gaps(self, namespace: str) -> list[Gap]:
        return [gap for gap in self.gaps if gap.namespace == namespace and not gap.acknowledged_at]

    def is_undecided(self, name: str) -> bool:
        """Whether another namespace has taken this name, and nobody has said what to do."""
        state = self.namespace(name)
        is_elsewhere = any(each.id == state.successor_id for each in self.namespaces.values())
        return bool(state.successor_id) and not (is_elsewhere or state.retired)

    def linked_namespace(self, own: str, named: str) -> str:
        """The archive's name for a namespace that a history of the namespace `own` names."""
        state = self.namespace(own)
        if named == (state.temporal_name or own):
            return own
        for name, other in self.namespaces.items():
            if other.temporal_name == named and set(other.cluster_ids) & set(state.cluster_ids):
                return name
        return named


def with_rules(summary: Summary, settings: Settings) -> Summary:
    """Settings that state no rules leave the archive's in force, unless their file gave those."""
    file = hashlib.sha256(settings.config.encode()).hexdigest() if settings.config else ""
    if settings.rules is None and not (file and file in summary.rule_files):
        return summary
    rules = settings.rules or []
    files = summary.rule_files if rules == summary.rules else ()
    return summary.having(rules=rules, rule_files=tuple(dict.fromkeys((*files, file))))
