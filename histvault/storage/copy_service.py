"""Starting a copy, and keeping it up to date as a service."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from histvault.errors import BadInput, Refusal
from histvault.model.times import EPOCH, now
from histvault.runtime import metrics
from histvault.runtime.health import Health, serve_health
from histvault.runtime.logs import log
from histvault.runtime.retries import FOREVER, retry_budget
from histvault.settings import Settings
from histvault.storage.metadata import known_copies, remember_copy
from histvault.storage.opening import keep_open
from histvault.storage.repository import Repository
from histvault.storage.stores import Store
from histvault.storage.upkeep.copying import Copier
from histvault.storage.writing import seal_if_allowed

_PAUSE_SECONDS = 10
# Only sealed packs are copied, and each sealing is an entry of the ledger.
_LONGEST_UNSEALED = timedelta(seconds=30)


def _folder_of(store: Store) -> str:
    return store.url.partition("?")[0].rstrip("/") + "/"


async def start(
    repo: Repository, target: Store, *, anew: bool, progress: Callable[[int], None] = lambda _: None
) -> Copier:
    for store in repo.stores.values():
        outer, inner = sorted((_folder_of(store), _folder_of(target)), key=len)
        if inner.startswith(outer) and inner != outer:
            raise BadInput(
                f"{target.location} and the archive's store {store.location} lie one inside the "
                "other, so they would be lost together."
            )
    await repo.require_complete_catalog()
    await seal_if_allowed(repo)
    copier = Copier(repo, target, progress)
    await copier.start(may_create=anew or target.url not in await known_copies(repo.catalog))
    with suppress(Refusal):
        await remember_copy(repo.catalog, target.url)
    return copier


async def follow(settings: Settings, target: Store, *, anew: bool) -> None:
    """Until cancelled."""
    complete_as_of, has_begun = EPOCH, False
    # Worked out when it is scraped, so that it grows while a pass is stuck.
    metrics.COPY_LAG.labels(target.location).set_function(
        lambda: (now() - complete_as_of).total_seconds()
    )

    async def keep_copying(repo: Repository, health: Health) -> None:
        nonlocal complete_as_of, has_begun
        copier = await start(
            repo, target, anew=anew and not has_begun, progress=lambda _: health.progressed()
        )
        health.started = has_begun = True
        complete_as_of = max(complete_as_of, (await copier.state()).completed_at or EPOCH)
        with retry_budget(FOREVER):
            while True:
                done = await copier.run()
                complete_as_of = done.complete_as_of or complete_as_of
                metrics.COPY_UNDELETED.labels(target.location).set(len(done.undeleted))
                if done.packs or done.deleted:
                    log.info(
                        "copied",
                        packs=done.packs,
                        deleted=done.deleted,
                        undeleted=len(done.undeleted),
                    )
                for problem in done.problems:
                    log.error("the copy needs attention", cause=problem)
                health.progressed()
                await asyncio.sleep(_PAUSE_SECONDS)
                if (
                    done.unsealed_packs
                    and repo.is_writable
                    and complete_as_of < now() - _LONGEST_UNSEALED
                ):
                    await seal_if_allowed(repo)

    with serve_health(settings.metrics_address) as health:
        await keep_open(
            settings,
            "read",
            lambda repo: keep_copying(repo, health),
            lambda: health.started,
            health.paused,
        )
