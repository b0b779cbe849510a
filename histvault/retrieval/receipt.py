"""What an erasure leaves behind, in words, and the receipt that records it."""

from collections.abc import Sequence
from datetime import datetime

import msgspec
from more_itertools import chunked

from histvault.model.link import Link
from histvault.model.record import State
from histvault.model.runs import RunKey
from histvault.retrieval.erasure_plan import Selection
from histvault.storage.catalogs.base import PAGE_SIZE
from histvault.storage.metadata import known_copies
from histvault.storage.packs.histories import with_recorded
from histvault.storage.repository import Repository

_EXAMPLES = 3
_EXTERNAL_PAYLOAD = b"temporal.api.sdk.v1.ExternalStorageReference"


class ListedRun(msgspec.Struct, rename="camel", omit_defaults=True):
    """A run, as a plan or a receipt names it."""

    namespace: str
    workflow_id: str
    run_id: str
    digest: str
    holds: Sequence[str] = ()

    @classmethod
    def of(cls, key: RunKey, holds: Sequence[str] = ()) -> "ListedRun":
        return cls(*key, key.digest, holds)


class Receipt(msgspec.Struct, rename="camel", kw_only=True):
    """The record of one erasure, for whoever asked for it."""

    archive_id: str
    erased_at: datetime
    erased_by: str
    reason: str
    ledger: Link
    # False if a run was held or could not be judged, or a copy could not be removed.
    complete: bool
    erased: list[ListedRun]
    held: list[ListedRun]
    problems: list[str]
    out_of_reach: list[str]


def some_of(keys: Sequence[RunKey]) -> str:
    more = len(keys) - _EXAMPLES
    return "; ".join(map(str, keys[:_EXAMPLES])) + f"; and {more:,} more" * (more > 0)


def left_behind(selection: Selection) -> list[str]:
    """What is particular to these runs."""
    sentences = {
        "Related runs remain, which --family would erase too": selection.relatives,
        "Related runs are not archived, and may still arrive": selection.unarchived_relatives,
        "A child's input and result stay in its parent's history": selection.parents,
    }
    return [
        *(f"{text}: {some_of(keys)}." for text, keys in sentences.items() if keys),
        *(
            f"The schedule {name!r} started some of these runs. Their input stays in its own runs, "
            f"with the id {'temporal-sys-scheduler:' + name!r} in namespace {namespace!r}."
            for namespace, name in sorted(selection.schedules)
        ),
    ]


async def out_of_reach(repo: Repository, selection: Selection) -> list[str]:
    """It reads the histories, so it must come before the erasure."""
    external = []
    for keys in chunked(selection.plan.runs, PAGE_SIZE):
        stored = (await repo.catalog.get([key.digest for key in keys])).values()
        archived = (each.record for each in stored if each.record.state is State.ARCHIVED)
        external += [
            record.key
            async for record, history in with_recorded(repo, archived)
            if _EXTERNAL_PAYLOAD in (history or b"")
        ]
    is_opensearch = not repo.catalog.file_path
    return [
        *left_behind(selection),
        *(
            f"The {key} refers to payloads in external storage, which stay there."
            for key in external
        ),
        *(
            f"The copy {each} holds these runs until the next `histvault copy`."
            for each in await known_copies(repo.catalog)
        ),
        "Temporal keeps each run until its retention ends, or someone deletes it there.",
        "Exported tables hold these runs until the next `histvault export`. Backups and "
        "snapshots are not touched.",
        "The ids stay in logs, in the audit log's lines for reads, and in the Kafka topic if "
        "there is one.",
        *["OpenSearch's files hold the old records until it next merges them."] * is_opensearch,
    ]
