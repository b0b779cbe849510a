import json

from google.protobuf import json_format
from hypothesis import given
from hypothesis import strategies as st

from histvault import Archive
from histvault.enrich.events import Events
from histvault.enrich.paths import folded, path_of
from histvault.enrich.rendering import event_json, json_text, payload_value
from tests.made_up import history_of, payload, payloads
from tests.payments import Shop, store_from
from tests.support import about, made_up_key


async def test_a_run_reads_as_steps_and_plain_json(embedded, client):
    shop, order = Shop(client), {"name": "José", "extras": True}
    shop.is_mended = True
    async with shop.worker(), embedded.repo() as repo:
        handle = await client.start_workflow(
            "Payment",
            order,
            id="extras",
            task_queue="payments",
            memo={"customer": "c-1"},
            static_summary="One order",
        )
        key = await store_from(repo, client, handle)
        shop.is_mended = False
        told = await store_from(repo, client, await shop.told_while_shipping("told", {}))
        assert list(map(str, await Archive(repo).steps(*key))) == [
            "activity charge: completed",
            "local activity receipt: completed",
            "timer 10ms: fired",
            "child workflow Payment: completed",
            "activity ship: completed",
            "workflow Payment: completed",
        ]
        assert "MarkerRecorded patch receipts" in path_of(
            (await Archive(repo).open_history(*key))[1].parsed()
        )
    assert (await embedded.run("show", *about(told), "--steps")).out.splitlines() == [
        "activity charge: completed",
        "activity ship: failed: Down: warehouse down",
        "signal note: received",
        "update amend: completed",
        "workflow Payment: failed: Down: warehouse down",
    ]
    for command in ("describe", "show"):
        shown = (await embedded.run(command, *about(key))).out
        for part in ('"name": "José"', 'Summary: "One order"', '"customer": "c-1"', '"told": []'):
            assert part in shown
    detailed = (await embedded.run("show", *about(told), "--detailed")).out
    assert 'result[0]: "charge done"' in detailed and 'input[0]: "gift"' in detailed


def test_a_payload_keeps_its_numbers_and_says_what_it_cannot_show():
    for stored, shown in (
        (payload(b'{"n": 9007199254740993123, "x": 1.10}'), '{"n":9007199254740993123,"x":1.10}'),
        (payload(rb'"Jos\u00e9 \\u00e9 \u001b \ud83d\ude42"'), r'"José \\u00e9 \u001b 🙂"'),
        (payload(b"{broken"), '"{broken"'),
        (payload(b"\xff", b"binary/encrypted"), '"[binary/encrypted, 1 bytes]"'),
    ):
        assert json_text(payload_value(stored)) == shown


async def test_events_as_json_are_what_protobuf_makes_of_them(zoo_site):
    for history in (await zoo_site.histories()).values():
        for event in Events(history).all:
            assert json.loads(json_text(event_json(event))) == json_format.MessageToDict(event)


@given(st.lists(st.tuples(st.lists(st.integers(1, 4), min_size=1), st.integers(1, 3)), max_size=4))
def test_loops_fold_whatever_their_rounds(loops):
    """Each loop has an inner one, whose rounds differ from round to round."""
    run, once = [], []
    for number, (inner_rounds, width) in enumerate(loops):
        inner = [f"inner {number}.{each}" for each in range(width)]
        once += [f"outer {number}", *inner]
        for rounds in inner_rounds:
            run += [f"outer {number}", *inner * rounds]
    assert folded(run) == once


def test_the_versions_of_go_and_java_are_paths_of_their_own():
    def path(name, version):
        details = {name: payloads("fees"), "version": payloads(version)}
        marker = "MARKER_RECORDED", {"marker_name": "Version", "details": details}
        return path_of(Events(history_of(made_up_key(0), marker)))[0]

    assert path("change-id", 1) == path("changeId", 1) == "MarkerRecorded patch fees version 1"
    assert path("change-id", 2) != path("change-id", 1)
