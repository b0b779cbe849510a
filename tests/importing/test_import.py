import base64
import gzip
import json
import os
import re
from pathlib import Path

import pytest
from google.protobuf.json_format import MessageToDict
from temporalio.api.export.v1 import WorkflowExecutions
from temporalio.api.history.v1 import History

from dev.processes import eventually
from histvault import Archive
from histvault.importing import files
from histvault.importing.importer import Importer
from histvault.importing.naming import Naming
from tests.support import about, temporal_says
from tests.zoo import EXACT_NUMBERS

PUBLIC_HISTORIES = Path(__file__).parents[3] / "shared/histories"


async def live(zoo, name, run_id=None):
    return History(
        events=(await zoo.client.get_workflow_handle(name, run_id=run_id).fetch_history()).events
    )


async def imported(site, *locations, **naming):
    said = []
    async with site.repo() as repo:
        importer = Importer(repo, Naming(**naming), said.append, lambda _: None)
        await importer.run(list(map(str, locations)))
    return +importer.counts, "\n".join(said)


async def stored(site, namespace, name):
    async with site.repo("read") as repo:
        return History(events=(await Archive(repo).history(namespace, name)).events)


def pascal_case_enums(text):
    prefixes = "EVENT_TYPE|TASK_QUEUE_KIND|RETRY_STATE"
    return re.sub(
        f'"(?:{prefixes})_([A-Z_]+)"', lambda found: f'"{found[1].title().replace("_", "")}"', text
    )


SHAPES = {
    "wrapped": lambda saved: json.dumps({"history": saved}).encode(),
    "bare": lambda saved: json.dumps(saved["events"]).encode(),
    "array of histories": lambda saved: json.dumps([saved]).encode(),
    "newest first": lambda saved: json.dumps({"events": saved["events"][::-1]}).encode(),
    "gzipped": lambda saved: gzip.compress(json.dumps(saved).encode()),
    "with a BOM": lambda saved: json.dumps(saved).encode("utf-8-sig"),
    "from PowerShell": lambda saved: (
        json.dumps(saved, indent=1).replace("\n", "\r\n").encode("utf-16")
    ),
    "PascalCase": lambda saved: pascal_case_enums(json.dumps(saved)).encode(),
}


@pytest.mark.parametrize("shape", SHAPES)
async def test_every_shape_of_json_gives_the_same_history(embedded, zoo, tmp_path, shape):
    original = await live(zoo, "failed")
    (tmp_path / "saved").write_bytes(SHAPES[shape](MessageToDict(original)))
    assert await imported(embedded, tmp_path / "saved") == ({"imported": 1}, "")
    assert await stored(embedded, "default", "failed") == original
    assert (await embedded.records())[0].archival.converted


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("value", [EXACT_NUMBERS.decode(), '"abcd"', "[1.10]"])
async def test_decoded_payloads_are_restored_and_never_junk(embedded, zoo, tmp_path, value, bare):
    saved = MessageToDict(await live(zoo, "numbers"))
    envelope = {"metadata": {"encoding": base64.b64encode(b"json/plain").decode()}, "data": "VALUE"}
    saved["events"][0]["workflowExecutionStartedEventAttributes"]["input"] = (
        ["VALUE"] if bare else {"payloads": [envelope]}
    )
    (tmp_path / "ui.json").write_text(json.dumps(saved).replace('"VALUE"', value))
    assert "decoded" in (await imported(embedded, tmp_path / "ui.json"))[1]
    started = (
        (await stored(embedded, "default", "numbers"))
        .events[0]
        .workflow_execution_started_event_attributes
    )
    assert started.input.payloads[0].data == value.encode()


async def test_a_payload_with_nan_is_kept_as_it_is(embedded, zoo, tmp_path):
    original = await live(zoo, "numbers")
    started = original.events[0].workflow_execution_started_event_attributes
    started.input.payloads[0].data = b'{"score":NaN,"limit":-Infinity}'
    (tmp_path / "saved").write_text(json.dumps(MessageToDict(original)))
    assert await imported(embedded, tmp_path / "saved") == ({"imported": 1}, "")
    assert await stored(embedded, "default", "numbers") == original


async def test_odd_events_do_not_break_searches_or_explanations(site, zoo, tmp_path):
    history = await live(zoo, "busy")
    for event in history.events:
        event.ClearField("workflow_task_completed_event_attributes")
        if event.HasField("marker_recorded_event_attributes"):
            event.marker_recorded_event_attributes.details["data"].payloads[
                0
            ].data = b'{"attempt":true}'
    (tmp_path / "saved").write_text(json.dumps(MessageToDict(history)))
    await imported(site, tmp_path / "saved")
    (record,) = await site.records()
    assert not record.archival.minimal and record.activities[-1].attempt == 1
    assert "completed" in (await site.json("explain", *about(record.key)))["summary"]


async def test_bad_files_are_named_and_do_not_stop_the_rest(site, zoo, stack, tmp_path):
    folder, shown = (
        tmp_path / "files",
        ("workflow", "show", "-n", zoo.namespace, "-o", "json", "-w"),
    )
    folder.mkdir()
    good = await temporal_says(stack.temporal.address, *shown, "failed")
    nameless = json.loads(await temporal_says(stack.temporal.address, *shown, "busy"))
    started = nameless["events"][0]["workflowExecutionStartedEventAttributes"]
    started["fromTheFuture"] = started.pop("workflowId")
    files = {
        "a-good.json": good,
        "a-reset.json": await temporal_says(stack.temporal.address, *shown, "reused"),
        "again.json": good,
        "changed.json": good.replace("gateway error", "another error"),
        "empty.json": "",
        "invoice 7.json": json.dumps(nameless),
        "no-unicode.json": good.replace('"eventId": "2"', '"eventId": "2", "principal": "\\ud800"'),
        "open.json": json.dumps({"events": json.loads(good)["events"][:4]}),
        "timeless.json": re.sub(
            r'"eventTime": "[^"]*"', '"eventTime": "0001-01-01T00:00:00Z"', good
        ),
        "truncated.json": good[:500],
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    done = await site.run("import", folder, tmp_path / "nowhere", "-n", "old", code=1)
    assert done.out == "3 imported, 1 already archived, 7 refused\n"
    for said in (
        "changed.json: the archive holds a different",
        "empty.json: it is empty",
        "still open",
        "timeless.json: its last event has no time",
        "nowhere: it does not exist",
        "archived as 'invoice 7'",
        "fromTheFuture",
    ):
        assert said in done.err
    reset = await site.json("describe", "-n", "old", "-w", "reused")
    assert reset["runId"] == (await zoo.client.get_workflow_handle("reused").describe()).run_id


async def test_a_folder_is_read_past_links_pipes_and_odd_names(embedded, zoo, tmp_path):
    saved = MessageToDict(await live(zoo, "failed"))
    del saved["events"][0]["workflowExecutionStartedEventAttributes"]["workflowId"]
    (folder := tmp_path / "files").mkdir()
    (elsewhere := tmp_path / ".elsewhere").mkdir()
    (folder / ".git/objects").mkdir(parents=True)
    (folder / ".git/objects/ab").write_text("no history")
    (elsewhere / os.fsdecode(b"caf\xe9.JSON")).write_text(json.dumps(saved | {"namespace": None}))
    (folder / "half.json").write_text(json.dumps(saved | {"workflowId": "\ud800"}))
    for name, target in (("linked", elsewhere), ("circle", folder), ("dangling", "nowhere")):
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")
    counts, said = await imported(embedded, folder.as_uri())
    assert counts == {"imported": 1, "refused": 3}
    assert (await embedded.records())[0].key[:2] == ("default", "caf\ufffd")
    for cause in ("dangling: it does not exist", "pipe: it is not a regular", "not valid Unicode"):
        assert cause in said


async def test_a_history_can_be_piped_in(embedded, zoo, stack):
    for location, name in (("-", "failed"), ("/dev/stdin", "busy")):
        shown = ("workflow", "show", "-n", zoo.namespace, "-o", "json", "-w", name)
        piped = (await temporal_says(stack.temporal.address, *shown)).encode()
        assert (await embedded.run("import", location, stdin=piped)).out == "1 imported\n"
        assert await stored(embedded, "default", name) == await live(zoo, name)
    assert "is empty" in (await embedded.run("import", "", code=2)).err
    assert "does not exist" in (await embedded.run("import", "~nobody-here/a", code=1)).err
    assert "--follow" in (await embedded.run("import", "-", "--follow", code=2)).err


async def test_cloud_export_is_resumable_and_a_repeat_appears_once(cluster, zoo):
    histories = [await live(zoo, name) for name in ("failed", "busy", "parent")]
    prefix = "sink/temporal-workflow-history/export/prod.a1b2c/2026/03/01/12/"
    url = f"{cluster.env['HISTVAULT_STORE']}/sink"

    async def deliver(name, chosen):
        async with cluster.repo() as repo:
            data = WorkflowExecutions(
                items=[{"history": each} for each in chosen]
            ).SerializeToString()
            await repo.stores["default"].put(prefix + name, data)

    await deliver("00/a", histories[:2])
    assert await imported(cluster, url) == ({"imported": 2}, "")
    await deliver("30/b", histories[1:])
    assert await imported(cluster, url) == ({"imported": 1, "alreadyArchived": 1}, "")
    assert await stored(cluster, "prod.a1b2c", "parent") == histories[2]
    assert [record.archival.converted for record in await cluster.records()] == [False] * 3


async def test_an_export_file_is_streamed_and_one_cut_short_is_named(
    embedded, zoo, tmp_path, monkeypatch
):
    monkeypatch.setattr(files, "_CHUNK_BYTES", 1000)
    histories = [await live(zoo, name) for name in ("failed", "busy", "parent")]
    data = WorkflowExecutions(items=[{"history": each} for each in histories]).SerializeToString()
    (file := tmp_path / "export").write_bytes(data[:-10])
    counts, said = await imported(embedded, file)
    assert counts == {"imported": 2, "refused": 1} and "cut short" in said
    for whole in (data, gzip.compress(data)):
        file.write_bytes(whole)
        assert (await imported(embedded, file))[1] == ""
    assert await stored(embedded, "default", "parent") == histories[2]


async def test_a_prefix_without_files_is_an_error(cluster):
    done = await cluster.run("import", f"{cluster.env['HISTVAULT_STORE']}/mistyped", code=1)
    assert "mistyped: it holds no files" in done.err


async def test_follow_imports_files_as_they_arrive(embedded, zoo, tmp_path):
    folder = tmp_path / "temporal-workflow-history/export/prod"
    folder.mkdir(parents=True)

    async def deliver(name):
        data = WorkflowExecutions(items=[{"history": await live(zoo, name)}]).SerializeToString()
        (folder / name).write_bytes(data)

        async def is_archived():
            return name in [record.workflow_id for record in await embedded.records()]

        return is_archived

    async with embedded.repo():
        first_is_archived = await deliver("failed")
    with embedded.service("import", "--follow", str(folder)) as follower:
        await eventually(first_is_archived)
        await eventually(await deliver("busy"), pause=1)
        assert await follower.stop() == 0
    assert follower.log.read_text().endswith("2 imported\n")


async def test_an_erased_run_is_not_imported_again(embedded, zoo, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(MessageToDict(await live(zoo, "failed"))))
    await imported(embedded, tmp_path / "run.json")
    await embedded.run("erase", *about((await embedded.records())[0].key), "--yes")
    assert (await imported(embedded, tmp_path / "run.json"))[0] == {"erased": 1}


async def test_a_history_in_several_native_parts_is_joined(embedded, zoo, tmp_path):
    original, run_id = (
        await live(zoo, "inv/7"),
        (await zoo.client.get_workflow_handle("inv/7").describe()).run_id,
    )
    folder = tmp_path / f"native/namespace-id/history/inv/7/{run_id}/0"
    folder.mkdir(parents=True)
    for number, event in enumerate(MessageToDict(original)["events"]):
        header = {"namespace": "old", "workflowId": "inv/7", "runId": run_id}
        (folder / str(number * 4)).write_text(
            json.dumps({"header": header, "body": [{"events": [event]}]})
        )
    assert await imported(embedded, tmp_path / "native") == ({"imported": 1}, "")
    assert await stored(embedded, "old", "inv/7") == original


@pytest.mark.skipif(
    not PUBLIC_HISTORIES.exists(), reason="the public histories are not part of the project"
)
async def test_public_histories_are_imported_whole_or_refused_with_a_cause(embedded):
    paths, taken = sorted(PUBLIC_HISTORIES.glob("*/*")), 0
    for number, path in enumerate(paths):
        counts, said = await imported(embedded, path, namespace=f"file-{number}")
        assert counts and ("refused" in counts) == (f"Refused {path}: " in said), path
        taken += "imported" in counts
    assert taken > len(paths) / 2
    assert [record.key for record in await embedded.records() if record.archival.minimal] == []


async def test_a_small_gzip_of_very_many_values_is_refused_before_it_is_parsed(embedded):
    (path := embedded.folder / "many.json.gz").write_bytes(
        gzip.compress(b"[" + b"{}," * 30_000_000, 1)
    )
    assert "20,000,000 JSON values" in (await embedded.run("import", path, code=1)).err
