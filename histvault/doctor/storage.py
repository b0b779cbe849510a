"""Checking the rules, the stores and the catalog, and that they are one archive's."""

import os
import sqlite3
import uuid
from contextlib import closing, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path

from histvault.doctor.checks import Checks
from histvault.doctor.stores import check_creatable, check_store
from histvault.errors import NotFound
from histvault.filters.tree import all_of
from histvault.model.record import Archival, Record, State
from histvault.model.rules import Policy
from histvault.model.runs import RunKey
from histvault.retrieval.status import general_problems
from histvault.settings import Settings
from histvault.storage.catalogs import Catalog, open_catalog
from histvault.storage.catalogs.base import Stored, Write
from histvault.storage.catalogs.sqlite_schema import SCHEMA_VERSION, version_of
from histvault.storage.ledger.summary import Summary, with_rules
from histvault.storage.opening import open_repository
from histvault.storage.stores import open_store

_ALLOW = "Check the credentials, and give the role what docs/permissions.md lists."


async def check_archive(checks: Checks, settings: Settings, *, writes: bool) -> Summary:
    """Gives what the ledger says, as far as it can be read."""
    async with checks.of("Rules", "settings") as check:
        Policy(settings.rules or ()).require_stores(settings.store_locations)
        check.detail = f"{len(settings.rules or ())} stated."
    for name, url in settings.store_locations.items():
        async with checks.of(subject := f"Store {name}", "settings", _ALLOW, quiet=True):
            store = open_store(url, settings)
        if not checks.has_failed(subject):
            await check_store(checks, subject, store, writes=writes)
    async with checks.of("Catalog", "settings", _ALLOW, quiet=True):
        catalog = open_catalog(settings)
    if not checks.has_failed("Catalog"):
        try:
            if catalog.file_path and _needs_converting(catalog.file_path):
                async with checks.of("Catalog", "open") as check:
                    check.skip(
                        f"{catalog.location} is an earlier release's, and must be converted.",
                        "Any other command does that, after which that release cannot open it.",
                    )
                return Summary()
            await _check_catalog(checks, catalog, writes=writes)
        finally:
            await catalog.close()
    return await _check_belonging(checks, settings, writes=writes)


def _needs_converting(path: str) -> bool:
    # What is wrong with the file is told when it is opened.
    with suppress(sqlite3.Error):
        if os.path.isfile(path):  # noqa: PTH113
            with closing(sqlite3.connect(path)) as database:
                return 0 < version_of(database) < SCHEMA_VERSION
    return False


async def _check_catalog(checks: Checks, catalog: Catalog, *, writes: bool) -> None:
    file, exists = Path(catalog.file_path) if catalog.file_path else None, False
    async with checks.of("Catalog", "open", _ALLOW) as check:
        check.detail, exists = catalog.location, await catalog.identity() is not None
        if not exists and not writes:
            check.fail(f"{catalog.location} does not exist.", "Check `catalog` and `index`.")
        elif not exists and file and not file.exists():
            check_creatable(check, file)
        elif not exists and not file:
            check.skip(f"{catalog.location} does not exist yet, so nothing could be tried in it.")
    # OpenSearch does not tell its time, but Amazon's front end and proxies do.
    if date := getattr(catalog, "server_date", None):
        async with checks.of("Catalog", "clock") as check:
            check.compare_clock(parsedate_to_datetime(date))
    if not exists:
        return
    key = RunKey("histvault-doctor", "nothing", str(uuid.uuid4()))
    async with checks.of("Catalog", "read", _ALLOW) as check:
        await catalog.get([key.digest])
        await catalog.metadata("namespaces")
        await catalog.change_token()
        check.detail = f"{await catalog.count(all_of()):,} records."
    if not writes:
        return
    async with checks.of("Catalog", "write", _ALLOW) as check:
        if not file:
            # No record has this version, so each is refused as a conflict, if it is allowed at all.
            never = Stored(Record(**key._asdict(), archival=Archival(State.PENDING)), (2**60, 1))
            await catalog.swap([Write(key.digest, never, never.record)])
            await catalog.delete({key.digest: never})
            await catalog.refresh()
            await catalog.queued()
            await catalog.dequeue([key.digest])
        elif not (os.access(file, os.W_OK) and os.access(file.parent, os.W_OK)):
            check.fail(f"This account cannot write to {file} or its folder.", "Change the rights.")


async def _check_belonging(checks: Checks, settings: Settings, *, writes: bool) -> Summary:
    summary = Summary()
    could_not_open = ("settings", "list", "get", "open")
    async with checks.of("Archive", "open", _ALLOW) as check:
        if any(each.result == "problem" and each.name in could_not_open for each in checks.done):
            check.skip("The problems above come first.")
            return summary
        try:
            async with open_repository(settings) as repo:
                await repo.require_complete_catalog()
                summary, problems = repo.summary, await general_problems(repo)
        except NotFound:
            if not writes:
                raise
            check.detail = "There is none yet. The first start creates it."
            return summary
        check.detail = "Its stores, ledger and catalog belong together."
        if problems:
            check.fail(" ".join(problems), "Run `histvault status`.")
        elif writes and repo.is_copy:
            check.fail("The store is a copy, which takes no new runs.", "Check `store`.")
    if writes and summary.archive_id:
        async with checks.of("Rules", "in force") as check:
            rules = with_rules(summary, settings).rules
            Policy(rules).require_stores(settings.store_locations, "The archive's rule")
            check.detail = f"The archive has {len(summary.rules)}."
            if rules != summary.rules:
                check.note(
                    f"These settings will replace the archive's {len(summary.rules)} for all."
                )
    return summary
