"""Gaps: close times whose runs Temporal may have deleted before a scan listed them."""

from datetime import datetime

from histvault.model.times import is_in_the_future, now, whole_second
from histvault.runtime.logs import log
from histvault.storage.ledger.summary import Gap, Summary
from histvault.storage.metadata import Checkpoint
from histvault.storage.repository import Repository


async def account_for(
    repo: Repository, namespace: str, checkpoint: Checkpoint, end: datetime, listed_at: datetime
) -> None:
    """For a listing that went on from the checkpoint up to `end`. It moves `listed_until`."""
    state, start = repo.summary.namespace(namespace), checkpoint.listed_until
    doubtful_until = min(end, whole_second(state.retention.horizon(listed_at)))
    if state.covered_from and doubtful_until > max(start, state.covered_from):
        start = max(start, (await repo.ledger.inventory()).covered_until(namespace))
        await record_gap(repo, namespace, start, doubtful_until)
    checkpoint.listed_until = max(checkpoint.listed_until, end)


async def record_gap(repo: Repository, namespace: str, start: datetime, end: datetime) -> None:
    before = repo.summary.open_gaps(namespace)
    await repo.change_summary("gap found", lambda summary: with_gap(summary, namespace, start, end))
    for gap in repo.summary.open_gaps(namespace):
        if gap not in before:
            log.error(
                "GAP: runs may have been lost",
                namespace=namespace,
                start=str(gap.start),
                end=str(gap.end),
            )


def unlisted_gaps(repo: Repository, namespace: str) -> list[Gap]:
    """Those whose runs Temporal may still have, and so may still fail on."""
    horizon = repo.summary.namespace(namespace).retention.horizon(now())
    return [
        gap
        for gap in repo.summary.gaps
        if (gap.namespace, gap.cause) == (namespace, "unlisted") and gap.end > horizon
    ]


async def record_unlisted(repo: Repository, gap: Gap) -> None:
    def add(summary: Summary) -> Summary:
        is_known = any(is_same_gap(gap, each) for each in summary.gaps)
        return summary if is_known else summary.having(gaps=(*summary.gaps, gap))

    if repo.is_writable:
        await repo.change_summary("gap found", add)
    log.error("GAP: runs cannot be listed", namespace=gap.namespace, gap=str(gap))


async def withdraw_gap(repo: Repository, gap: Gap) -> None:
    def remove(summary: Summary) -> Summary:
        return summary.having(gaps=tuple(g for g in summary.gaps if not is_same_gap(gap, g)))

    await repo.change_summary("gap withdrawn", remove)


def is_same_gap(one: Gap, other: Gap) -> bool:
    """Whenever it was found, and whether or not it has been acknowledged."""
    return (one.namespace, one.cause, one.start) == (other.namespace, other.cause, other.start)


def with_gap(summary: Summary, namespace: str, start: datetime, end: datetime) -> Summary:
    """What lies before the first scan is no gap. It moves the beginning of the coverage."""
    state = summary.namespace(namespace)
    if not (state.first_scan_at and state.covered_from):
        return summary
    if start < min(end, state.first_scan_at):
        start = min(end, state.first_scan_at)
        summary = summary.with_namespace(namespace, covered_from=max(state.covered_from, start))
    gaps = list(summary.gaps)
    alike = [gap for gap in gaps if (gap.namespace, gap.cause) == (namespace, "retention")]
    for gap in sorted(alike, key=lambda gap: gap.start):
        start = gap.end if gap.start <= start <= gap.end else start
    if start >= end:
        return summary
    for gap in alike:
        if gap.end == start and not gap.acknowledged_at:
            gaps.remove(gap)
            start = gap.start
    return summary.having(gaps=(*gaps, Gap(namespace, start, end, "retention", now())))


async def trusted(repo: Repository, namespace: str, checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint, less what a machine whose clock was ahead has added to it and to the gaps."""
    checkpoint.listed_until = max(checkpoint.listed_until, checkpoint.scanned_until)
    if not checkpoint.is_in_the_future:
        return checkpoint
    false = [
        gap
        for gap in repo.summary.gaps
        if gap.namespace == namespace and is_in_the_future(gap.found_at)
    ]
    log.warning("a scan ran with its clock ahead, so this one goes back", namespace=namespace)
    if false and repo.is_writable:
        await repo.change_summary(
            "gap withdrawn",
            lambda summary: summary.having(
                gaps=tuple(gap for gap in summary.gaps if gap not in false)
            ),
        )
    listed_until = min([gap.start for gap in false], default=checkpoint.latest_close)
    return Checkpoint(
        listed_until=min(listed_until, whole_second(now())), latest_close=checkpoint.latest_close
    )
