"""Checking one store. What it writes there it deletes again."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from histvault.doctor.checks import Check, Checks
from histvault.errors import HistvaultError, NotFound, ServiceError
from histvault.storage import layout
from histvault.storage.marker import require_put_if_absent
from histvault.storage.stores import Store
from histvault.storage.stores.base import BucketRules, Version

_OWN_NAMES = (
    layout.MARKER,
    layout.PACKS,
    layout.LEDGER,
    layout.TOMBSTONES,
    layout.HOLDS,
    layout.QUARANTINE,
)


def _allow(store: Store, *actions: str) -> str:
    if store.provider == "folder":
        return "Give this account the right to use the folder."
    named = " and ".join(f"s3:{each}" for each in actions) if store.provider == "s3" else "this"
    return f"Check the credentials, and allow {named}."


def check_creatable(check: Check, path: Path) -> None:
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    check.detail = f"{path} does not exist yet, and can be created."
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        detail = f"{path} cannot be created, since this account cannot write to {nearest}."
        check.fail(detail, "Choose another place, or change the rights there.")


async def check_store(checks: Checks, subject: str, store: Store, *, writes: bool) -> None:
    exists = has_marker = False
    async with checks.of(subject, "list", _allow(store, "ListBucket")) as check:
        check.detail = store.location
        with suppress(NotFound):
            await anext(store.list(layout.MARKER), None)
            exists = store.provider != "folder" or Path(store.location).exists()
        if not exists and not writes:
            check.fail(f"{store.location} does not exist.", "Check the setting.")
        elif not exists and store.provider == "folder":
            check_creatable(check, Path(store.location))
        elif not exists and store.provider == "s3":
            detail = f"{store.location} has no bucket yet, so nothing could be tried in it."
            check.skip(detail, "Create it, or allow s3:CreateBucket.")
        elif not exists:
            check.fail(f"{store.location} does not exist.", "Create its container or bucket.")
    # A wrong clock can be why a request is refused, so this is asked even after a refusal.
    with suppress(HistvaultError):
        if theirs := await store.clock():
            async with checks.of(subject, "clock") as check:
                check.compare_clock(theirs)
    if not exists:
        return
    async with checks.of(subject, "get", _allow(store, "GetObject")):
        has_marker = await store.get_if_there(layout.MARKER) is not None
    rules = await _check_rules(checks, subject, store) if writes else None
    if rules and rules.locks_objects:
        await _check_locked(checks, subject, store, has_marker)
    elif writes:
        await _check_writes(checks, subject, store, rules)


async def _check_rules(checks: Checks, subject: str, store: Store) -> BucketRules | None:
    if store.provider == "folder":
        return None
    rules = None
    async with checks.of(subject, "lifecycle") as check:
        check.skip("histvault cannot read this provider's lifecycle and versioning.")
        try:
            rules = await store.bucket_rules()
        except ServiceError as error:
            actions = "GetLifecycleConfiguration", "GetBucketVersioning"
            check.skip(str(error), _allow(store, *actions, "GetBucketObjectLockConfiguration"))
        if rules:
            check.result, check.detail = "ok", "No rule deletes packs or makes them unreadable."
            harmful = [
                f"The rule {rule.id!r} {rule.effect}."
                for rule in rules.lifecycle
                if any(
                    own.startswith(rule.prefix) or rule.prefix.startswith(own) for own in _OWN_NAMES
                )
            ]
            if harmful:
                remedy = "Keep it off the store. Use `keep` to expire, and GLACIER_IR to save."
                check.fail(" ".join(harmful), remedy)
    if rules:
        async with checks.of(subject, "versioning") as check:
            check.detail = f"It is {'on' if rules.keeps_versions else 'off'}."
            if rules.locks_objects:
                check.note("Object Lock keeps erased runs in old versions until their lock ends.")
    return rules


async def _check_locked(checks: Checks, subject: str, store: Store, has_marker: bool) -> None:
    """Whatever is written to this bucket stays."""
    async with checks.of(subject, "put-if-absent", _allow(store, "PutObject")) as check:
        if has_marker:
            await require_put_if_absent(store)
        else:
            check.skip("Under Object Lock, a trial object could not be deleted.")
    async with checks.of(subject, "delete") as check:
        check.skip("Under Object Lock, a trial object could not be deleted.")


async def _check_writes(
    checks: Checks, subject: str, store: Store, rules: BucketRules | None
) -> None:
    name, data = f"doctor-{secrets.token_hex(8)}{layout.PARTIAL_SUFFIX}", secrets.token_bytes(16)
    keeps_versions = bool(rules and rules.keeps_versions)
    # Deleting comes first, so that nothing is written which could not be taken away.
    if keeps_versions:
        allow = _allow(store, "ListBucketVersions", "DeleteObjectVersion")
        async with checks.of(subject, "delete versions", allow) as check:
            await store.old_versions(name)
            await store.delete_version(Version(name, "null"))
        if check.result != "ok":
            return await _skip_puts(checks, subject)
    try:
        async with checks.of(subject, "delete", _allow(store, "DeleteObject")) as check:
            await store.delete(name)
        if check.result != "ok":
            return await _skip_puts(checks, subject)
        allow = f"{_allow(store, 'PutObject', 'GetObject')}"
        allow += " If a policy demands a key, add ?kms_key=." * (store.provider == "s3")
        async with checks.of(subject, "put", allow) as check:
            await store.put(name, data)
            if await store.get(name) != data or name not in [n async for n, _ in store.list(name)]:
                check.fail(
                    "What was put is not there to get and list at once.", "Use another server."
                )
        if check.result == "ok":
            async with checks.of(subject, "put-if-absent", allow) as check:
                if await store.put_new(name, data):
                    detail = "It ignores If-None-Match: *, so it cannot hold the ledger."
                    check.fail(detail, "Upgrade or change its server.")
            async with checks.of(subject, f"delete {name}", quiet=True):
                await store.delete(name)
    finally:
        if keeps_versions or not rules:
            with suppress(HistvaultError):
                await store.purge(name)
    return None


async def _skip_puts(checks: Checks, subject: str) -> None:
    async with checks.of(subject, "put") as check:
        check.skip("A trial object could not have been deleted.")
