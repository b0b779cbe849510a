import json
import random
import re
from datetime import timedelta
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from temporalio.api.history.v1 import History

from histvault import Archive, Search
from histvault.enrich.matching import Pattern
from histvault.errors import BadInput
from histvault.model.close_event import CloseEvent
from histvault.model.runs import Namespace
from histvault.retrieval import grep
from histvault.storage.packs.copies import fresh_copy
from histvault.storage.packs.indexing import Parsed
from histvault.storage.packs.listing import list_packs
from histvault.storage.packs.packer import Packer
from histvault.storage.tombstones import ErasedRuns, Tombstone, apply_tombstone
from histvault.storage.upkeep.sealing import seal_new_packs
from tests.made_up import history_of, payload, payloads, signal
from tests.support import NOON, made_up_key, store_runs
from tests.zoo import SECRET

KEYS = [made_up_key(number) for number in range(8)]
YESTERDAY = NOON - timedelta(days=1)
HISTORIES = {
    KEYS[0]: history_of(KEYS[0], input=payloads({"name": "José", "id": "cust-42"})),
    KEYS[1]: history_of(KEYS[1], result=payloads("cust-42 paid"), closed=YESTERDAY),
    KEYS[2]: history_of(KEYS[2], signal("a", "cust-42"), signal("b", 1), signal("c", "cust-42")),
    KEYS[3]: history_of(KEYS[3], memo={"fields": {"who": payload("cust-421")}}),
    KEYS[4]: history_of(KEYS[4], failure="no card for CUST-42"),
    KEYS[5]: history_of(KEYS[5], input=payloads(payload(b"cust-42", b"binary/encrypted"))),
    KEYS[6]: history_of(KEYS[6], workflow_type={"name": "cust-42"}),
}
FOUND = [(0, 1, "input"), (1, 2, "result"), (2, 2, "input"), (2, 4, "input"), (3, 1, "memo.who")]


def places(hits):
    return sorted((int(hit.workflow_id[8:]), hit.event_id, hit.field) for hit in hits)


async def found(repo, text, search="", **options):
    finding = await Archive(repo).grep(text, search, **options)
    return places([hit async for hit in finding.hits()])


@pytest.fixture(params=[25, 0], ids=["by packs", "by records"])
def every_run(request, monkeypatch):
    monkeypatch.setattr(grep, "_COST_OF_A_RECORD", request.param)
    return Search("WorkflowId STARTS_WITH 'made'")


@given(
    st.text(max_size=5),
    st.text(min_size=1, max_size=8),
    st.text(max_size=5),
    st.sampled_from(["as it is", "escaped", "upper hex", "like Go and PHP"]),
    st.booleans(),
)
def test_a_text_is_found_however_json_spells_it(before, text, after, style, ignore_case):
    written = json.dumps(before + text + after, ensure_ascii=style != "as it is")
    if style == "upper hex":
        written = re.sub(r"\\(u....|.)", lambda e: e[0][:2] + e[0][2:].upper(), written)
    if style == "like Go and PHP":
        written = written.replace("<", r"\u003c").replace("&", r"\u0026").replace("/", r"\/")
    data = history_of(KEYS[0], input=payloads(written.encode()))
    for pattern in (
        Pattern(text, ignore_case=ignore_case),
        Pattern(f"x?{re.escape(text)}", regex=True),
    ):
        assert pattern.may_be_in(data) and pattern.first_in(History.FromString(data).events[0])


def test_a_dangerous_or_wrong_expression_is_refused(monkeypatch):
    for text, cause in (("(", "not valid"), ("a|", "every run"), ("", "1 to 1,000")):
        with pytest.raises(BadInput, match=cause):
            Pattern(text, regex=True)
    monkeypatch.setattr("histvault.enrich.matching._REGEX_SECONDS", 0.05)
    event = History.FromString(history_of(KEYS[0], input=payloads("a" * 60))).events[0]
    with pytest.raises(BadInput, match="took over"):
        Pattern("(a+)+b", regex=True).first_in(event)


async def test_options_narrowing_and_pages(site, every_run):
    async with site.repo() as repo:
        await store_runs(repo, HISTORIES)
        assert await found(repo, "cust-42", every_run) == FOUND
        assert await found(repo, "cust-42", every_run, word=True) == FOUND[:4]
        assert await found(repo, "JOSÉ", every_run, ignore_case=True) == FOUND[:1]
        assert await found(repo, r"(?i)for cust-\d+", every_run, regex=True) == [
            (4, 2, "failure.message")
        ]
        before_noon = every_run._replace(until=(NOON - timedelta(hours=1)).isoformat())
        assert await found(repo, "cust-42", before_noon) == FOUND[1:2]
        assert await found(repo, "cust-42", "HistoryLength > 2") == FOUND[2:4]
        assert await found(repo, "cust-42", Search(namespaces=["other"])) == []
        for limit, seconds in ((1, 60), (100, 0)):
            hits, cursor = [], None
            while True:
                page = await (await Archive(repo).grep("cust-42", every_run)).page(
                    limit, cursor, seconds
                )
                hits, cursor, last = hits + page.hits, page.next_cursor, cursor
                assert page.encoded_runs == 1 and len(page.hits) <= limit
                if not cursor:
                    break
            assert places(hits) == FOUND
        with pytest.raises(BadInput, match="cursor"):
            await (await Archive(repo).grep("other", every_run)).page(1, last)


async def test_a_superseded_copy_is_never_shown_and_a_moved_one_once(embedded):
    async with embedded.repo() as repo:
        await store_runs(repo, HISTORIES)
        archive = Archive(repo)
        async with Packer(repo) as packer:
            for key, history in ((KEYS[0], history_of(KEYS[0])), (KEYS[2], HISTORIES[KEYS[2]])):
                current = await archive.describe(*key)
                await packer.add(
                    fresh_copy(repo, Namespace("shop"), CloseEvent(*key), Parsed(history), current)
                )
        assert await found(repo, "cust-42") == FOUND[1:]


async def test_runs_that_move_during_a_search_are_found_once(embedded):
    keys = [made_up_key(number) for number in range(12)]
    async with embedded.repo() as repo:
        for key in keys:
            await store_runs(repo, {key: history_of(key, input=payloads("needle"))})
        await seal_new_packs(repo)
        hits = (await Archive(repo).grep("needle")).hits()
        first = await anext(hits)
        await embedded.run("compact", "--yes")
        assert len(await list_packs(repo.stores_in_use)) == 1
        assert places([first, *[hit async for hit in hits]]) == [(n, 1, "input") for n in range(12)]


@pytest.mark.parametrize("harm", ["deleted", "altered"])
@pytest.mark.parametrize("is_sealed", [False, True])
async def test_damage_is_not_taken_for_no_match(embedded, harm, is_sealed):
    async with embedded.repo() as repo:
        await store_runs(repo, {KEYS[0]: HISTORIES[KEYS[0]]})
        if is_sealed:
            await seal_new_packs(repo)
    (pack,) = (embedded.folder / "data").rglob("*.pb.zst")
    data = pack.read_bytes()
    pack.unlink()
    if harm == "altered":
        pack.write_bytes(data[:30] + bytes([data[30] ^ 1]) + data[31:])
    assert "1 run could not be read" in (await embedded.run("grep", "absent", code=2)).err


async def test_every_frame_of_a_sealed_pack_is_searched(embedded):
    """Frames of several blocks, and blocks that are raw, compressed and one repeated byte."""
    fillers = [random.Random(1).randbytes(300_000), b"a" * 600_000, b"ab" * 100_000, b""]
    histories = {
        key: history_of(key, input=payloads(payload(filler, b"binary/plain"), f"needle-{number}"))
        for number, (key, filler) in enumerate(zip(KEYS, fillers, strict=False))
    }
    async with embedded.repo() as repo:
        await store_runs(repo, histories)
        await seal_new_packs(repo)
        for number in range(4):
            assert await found(repo, f"needle-{number}") == [(number, 1, "input")]
        with mock.patch("histvault.storage.packs.sifting.Pack", side_effect=AssertionError):
            page = await (await Archive(repo).grep("absent")).page()
        assert (page.hits, page.searched_runs, page.notes) == ([], 4, [])


async def test_its_output_feeds_hold_dump_and_erase(embedded, tmp_path):
    twin = KEYS[0]._replace(namespace="other")
    async with embedded.repo() as repo:
        await store_runs(repo, HISTORIES | {twin: history_of(twin)})
    hits = await embedded.run("grep", "--word", "cust-42", "-o", "jsonl")
    assert "1 run has encoded payloads" in hits.err
    named = await embedded.run("grep", "José", "-o", "jsonl")
    assert json.loads(named.out)["context"] == '{"name": "José", "id": "cust-42"}'
    await embedded.run("hold", "add", "case", "--runs", "-", "--reason", "r", stdin=named.stdout)
    assert (await embedded.json("dump", tmp_path / "out", "--runs", "-", stdin=hits.stdout))[
        "files"
    ] == 3
    for listed, cause in ((b"\n", "names no run"), (b"shop made-up-1", "line 1")):
        assert cause in (await embedded.run("erase", "--runs", "-", "-y", stdin=listed, code=2)).err
    saved = tmp_path / "saved.jsonl"
    saved.write_bytes(hits.out.replace("\n", "\r\n").encode("utf-16"))
    erased = await embedded.run("erase", "--runs", saved, "-y", code=1)
    assert "2 runs erased" in erased.out and "The hold 'case' keeps 1" in erased.err
    assert "Nothing matches" in (await embedded.run("grep", "paid", code=1)).err
    left = {record.key for record in await embedded.records() if record.workflow_id}
    assert left == {twin, KEYS[0], *KEYS[3:7]}


async def test_an_erased_run_is_not_shown_while_its_bytes_remain(embedded):
    async with embedded.repo() as repo:
        await store_runs(repo, HISTORIES)
        erased = ErasedRuns("shop", [], [KEYS[0].digest])
        await apply_tombstone(repo.catalog, Tombstone(NOON, "erased", [erased]))
        assert await found(repo, "cust-42") == FOUND[1:]


async def test_decoding_finds_what_a_codec_hides(zoo_site, codec_server):
    async with zoo_site.repo("read", codec_endpoint=codec_server) as repo:
        plain, decoded = [await Archive(repo).grep(SECRET, decode=each) for each in (False, True)]
        assert [hit async for hit in plain.hits()] == [] and plain.encoded_runs == 1
        hits = [hit async for hit in decoded.hits()]
    assert {hit.workflow_id for hit in hits} == {"encrypted"} and not decoded.notes
    assert {hit.field.partition(".")[0] for hit in hits} == {"input", "failure"}
