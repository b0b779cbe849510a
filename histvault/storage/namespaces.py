"""Which of Temporal's namespaces each name in the archive stands for."""

import shlex
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

from histvault.errors import BadInput, ForeignNamespace, NotFound, suggest
from histvault.model.runs import Namespace
from histvault.model.times import is_in_the_future, now, whole_second
from histvault.storage.ledger.summary import Summary
from histvault.storage.metadata import Checkpoint, load_checkpoints, save_checkpoint
from histvault.storage.repository import Repository

if TYPE_CHECKING:
    from histvault.temporal.client import Temporal

_TIME_TO_REACH_OLDEST_RUN = timedelta(minutes=1)


async def admit(repo: Repository, namespace: Namespace) -> None:
    """Raises ForeignNamespace unless this is the namespace that the archive knows by its name.

    It touches the ledger only if Temporal's description says something new.
    """
    name = namespace.name
    if repo.is_writable and not repo.namespace_recorder.has_recorded(namespace):
        if _as_described(repo.summary, namespace) != repo.summary:
            await repo.change_summary(
                "namespace described", lambda summary: _as_described(summary, namespace)
            )
        if _is_known(repo.summary, namespace):
            await repo.namespace_recorder.record(namespace)
    if not _is_known(repo.summary, namespace):
        if repo.ledger.exists:
            await repo.ledger.refresh()
        if not _is_known(repo.summary, namespace):
            raise ForeignNamespace(
                f"Namespace {name!r} has the id {namespace.id} in this Temporal, but the "
                f"archive's runs are of the one with the id {repo.summary.namespace(name).id}. "
                f"Check the address. {ways_forward(name)}"
            )


async def admit_by_name(repo: Repository, temporal: "Temporal", name: str) -> Namespace:
    await admit(repo, namespace := await temporal.namespace(name))
    return namespace


async def admit_for_scanning(repo: Repository, namespaces: Sequence[Namespace]) -> None:
    """Notes, in one entry for all, where the coverage of new ones begins. It refuses none."""
    time = whole_second(now())

    def change(summary: Summary) -> Summary:
        for namespace in namespaces:
            summary = _as_described(summary, namespace)
            if not _is_known(summary, namespace):
                continue
            summary = summary.with_namespace(namespace.name, retired=False)
            state = summary.namespace(namespace.name)
            if not state.first_scan_at or is_in_the_future(state.first_scan_at):
                covered_from = min(time, state.retention.horizon(time + _TIME_TO_REACH_OLDEST_RUN))
                summary = summary.with_namespace(
                    namespace.name, first_scan_at=time, covered_from=covered_from
                )
        return summary

    if change(repo.summary) != repo.summary:
        await repo.change_summary("scan started", change)


def ways_forward(name: str) -> str:
    return (
        "If it is the same namespace, as after a move to Temporal Cloud, run `histvault "
        f"namespace accept {shlex.quote(name)}`. If it is another, archive it under another name "
        "with the setting archive_as."
    )


def _is_known(summary: Summary, namespace: Namespace) -> bool:
    return summary.namespace(namespace.name).id in ("", namespace.id)


def _as_described(summary: Summary, namespace: Namespace) -> Summary:
    state, cluster = summary.namespace(namespace.name), namespace.cluster_id
    if not _is_known(summary, namespace):
        # Its own cluster has given its name away, so tokens for that name now belong to others.
        is_elsewhere = cluster and state.cluster_ids and cluster not in state.cluster_ids
        return (
            summary
            if is_elsewhere
            else summary.with_namespace(namespace.name, successor_id=namespace.id)
        )
    seconds = namespace.retention and namespace.retention.total_seconds()
    summary = summary.with_namespace(
        namespace.name,
        id=namespace.id,
        temporal_name=namespace.temporal_name,
        cluster_ids=tuple(dict.fromkeys(filter(None, (*state.cluster_ids, cluster)))),
        retention=state.retention.changed_to(seconds or None, now()),
        successor_id="",
    )
    # The same, where the new namespace was given another name before it was ever refused.
    former = summary.namespace(namespace.temporal_name)
    if cluster in former.cluster_ids and former.id != namespace.id:
        return summary.with_namespace(namespace.temporal_name, successor_id=namespace.id)
    return summary


async def accept(repo: Repository, namespace: Namespace) -> bool:
    """Take this namespace to be the one that the archive knows by its name, from now on."""
    for name, state in repo.summary.namespaces.items():
        if state.id == namespace.id and name != namespace.name:
            raise BadInput(f"That namespace is archived under the name {name!r} already.")

    def change(summary: Summary) -> Summary:
        if _is_known(summary, namespace):
            return summary
        return _as_described(
            summary.with_namespace(namespace.name, id="", cluster_ids=()), namespace
        )

    if is_new := await repo.change_summary("namespace accepted", change):
        # The new namespace may have runs that closed before the old one's checkpoint.
        checkpoint = (await load_checkpoints(repo.catalog, [namespace.name]))[namespace.name]
        await save_checkpoint(
            repo.catalog, namespace.name, Checkpoint(listed_until=checkpoint.listed_until)
        )
    return is_new


async def retire(repo: Repository, name: str) -> bool:
    return await repo.change_summary(
        "namespace retired", lambda summary: summary.with_namespace(name, retired=True)
    )


def require_known(repo: Repository, name: str) -> None:
    if name not in repo.summary.namespaces:
        raise NotFound(
            "The archive has never scanned a namespace "
            f"{name!r}.{suggest(name, repo.summary.namespaces)}"
        )
