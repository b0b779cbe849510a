"""What a newer histvault may store, and the fields that a later release adds."""

import pytest

from histvault import Archive
from histvault.errors import CatalogIncomplete
from histvault.filters import fields
from histvault.model.record import RECORD_VERSION
from histvault.storage.packs import indexing
from histvault.storage.packs.builder import PackBuilder
from histvault.storage.upkeep import rebuild
from tests.support import edit_envelope, made_up_history, made_up_key, store_runs

KEYS = [made_up_key(number) for number in range(2)]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda envelope: envelope.update(region="eu"), "field 'region'"),
        (lambda envelope: envelope["runs"][0].update(pending=[1]), "field 'pending'"),
        (lambda envelope: envelope["runs"][0]["position"].update(part=2), "field 'part'"),
        (lambda envelope: envelope.update(compression="brotli"), "compression 'brotli'"),
        (lambda envelope: envelope.update(checksumAlgorithm="blake3"), "algorithm 'blake3'"),
    ],
)
async def test_a_pack_that_is_not_fully_understood_is_not_rewritten(
    embedded, monkeypatch, change, named
):
    finish = PackBuilder.finish

    def finish_as_a_newer_release(builder):
        envelope, data = finish(builder)
        return envelope, edit_envelope(data, change)

    async with embedded.repo() as repo:
        await store_runs(repo, {KEYS[0]: made_up_history(KEYS[0])})
        with monkeypatch.context() as patch:
            patch.setattr(PackBuilder, "finish", finish_as_a_newer_release)
            ((newer, _, _),) = (await store_runs(repo, {KEYS[1]: made_up_history(KEYS[1])})).written
        before = await newer.store.get(newer.name)
    error = (await embedded.run("compact", "--yes", code=1)).err
    assert named in error and "Upgrade histvault" in error
    assert await newer.store.get(newer.name) == before


async def test_a_new_field_is_refused_until_a_rebuild_has_filled_it(site, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.delitem(fields.FIELDS, "workflowType")
        async with site.repo() as repo:
            await store_runs(repo, {key: made_up_history(key) for key in KEYS})
    newer = RECORD_VERSION + 1
    marked = [
        (field, mark._replace(since=newer) if field.name == "workflowType" else mark)
        for field, mark in fields.MARKED
    ]
    monkeypatch.setattr(fields, "MARKED", marked)
    for module in (indexing, rebuild):
        monkeypatch.setattr(module, "RECORD_VERSION", newer)
    async with site.repo("rebuild") as repo:
        archive = Archive(repo)
        with pytest.raises(CatalogIncomplete, match=r"lack WorkflowType.*histvault rebuild"):
            await archive.count("WorkflowType = 'MadeUp'")
        assert (await archive.count("ExecutionStatus = 'Completed'")).count == 2
        await rebuild.rebuild(repo)
        assert (await archive.count("WorkflowType = 'MadeUp'")).count == 2
