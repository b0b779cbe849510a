"""Each form in which a payload or a whole history is saved."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from temporalio.api.export.v1 import ExportedExecutions, WorkflowExecutions

from histvault.errors import BadInput
from histvault.importing.conversion import Converter
from histvault.importing.files import load_json
from tests.histories import COMPLETED, FIRST_TASK, encoded, events_of, payload
from tests.importing.test_import import imported, stored

PLAIN = encoded("json/plain")
KEYS = st.sampled_from(["data", "metadata", "encoding", "payloads", "externalPayloads"]) | st.text()
TRICKY = st.sampled_from(["text", "", "json/plain", PLAIN, encoded("123"), encoded('{"a": 1}')])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TRICKY | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
FORMS = {
    "the CLI": lambda values: {"payloads": list(map(payload, values))},
    "the HTTP API": lambda values: values,
    "the UI, readable": lambda values: {
        "payloads": [{"metadata": {"encoding": "json/plain"}, "data": each} for each in values]
    },
    "the UI, decoded": lambda values: {
        "payloads": [
            {"metadata": {"encoding": PLAIN, "encodingDecoded": "json/plain"}, "data": each}
            for each in values
        ]
    },
    "an older UI": lambda values: {"payloads": values},
}


def converted(form=None, **start):
    saved = load_json(json.dumps(events_of("run", COMPLETED, **start)).encode())
    return Converter(form).history(saved).events[0].workflow_execution_started_event_attributes


def values_in(payloads):
    assert all(each.metadata.keys() == {"encoding"} for each in payloads)
    null = b"binary/null"
    return [None if p.metadata["encoding"] == null else json.loads(p.data) for p in payloads]


def is_like_a_payload(value):
    return isinstance(value, dict) and value.keys() <= {"data", "metadata", "externalPayloads"}


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=60)
@given(values=st.lists(VALUES, min_size=1, max_size=3))
@example(values=[{}, {"data": "text"}, None])
@example(values=[float("inf"), encoded("123"), ""])
@example(values=[encoded("123")])
def test_any_value_comes_back_or_is_refused_as_ambiguous(form, values):
    saved = FORMS[form](values)
    try:
        restored = converted(input=saved)
    except BadInput as error:
        assert "is ambiguous" in str(error) and form not in ("the CLI", "the UI, readable")
        assert any(isinstance(each, str) or is_like_a_payload(each) for each in values)
        restored = converted("decoded", input=saved)
    assert values_in(restored.input.payloads) == values


def test_the_rest_of_a_history_decides_what_one_payload_cannot():
    unlabelled = {"fields": {"a": {"data": "text"}}}
    raw = converted(memo=unlabelled, input={"payloads": [payload(1)]}).memo.fields["a"]
    assert (raw.data, dict(raw.metadata)) == (b"\xb5\xecm", {})
    bare = converted(memo=unlabelled, input=[1]).memo.fields["a"]
    assert values_in([bare]) == [{"data": "text"}]
    with pytest.raises(BadInput, match=r"Memo\.fields is ambiguous"):
        converted(memo=unlabelled)
    with pytest.raises(BadInput, match="ambiguous"):
        converted(input=[payload(1)])
    assert values_in(converted("raw", input=[payload(1)]).input.payloads) == [1]


def test_a_readable_payload_of_an_unknown_encoding_keeps_its_bytes():
    sealed = {"metadata": {"encoding": "acme/sealed"}, "data": encoded("secret")}
    plain = {"metadata": {"encoding": "json/plain"}, "data": 1}
    restored = converted(input={"payloads": [sealed, plain]}).input.payloads[0]
    assert (restored.metadata["encoding"], restored.data) == (b"acme/sealed", b"secret")
    assert values_in(converted(input={"payloads": [sealed, 1]}).input.payloads) == [sealed, 1]


def test_the_http_apis_protobuf_values_keep_their_type():
    (restored,) = converted(input=[{"_protoMessageType": "shop.Order", "id": 7}]).input.payloads
    assert dict(restored.metadata) == {"encoding": b"json/protobuf", "messageType": b"shop.Order"}
    assert restored.data == b'{"id":7}'


EVENTS = events_of("run", *FIRST_TASK, COMPLETED, input={"payloads": [payload("x")]})
HISTORY = Converter().history(EVENTS)
FOR_DISPLAY = {"attributes": {"type": "x"}, "classification": "New", "id": "1", "timestamp": "noon"}
FILES = {
    "an old download": json.dumps({"events": [event | FOR_DISPLAY for event in EVENTS]}).encode(),
    "Web v1": json.dumps(
        [{"details" if "Attr" in k else k: v for k, v in event.items()} for event in EVENTS]
    ).encode(),
    "lines": "\r\n".join(map(json.dumps, EVENTS)).encode(),
    "lines, newest first": "\n".join(map(json.dumps, EVENTS[::-1])).encode(),
    "binary": HISTORY.SerializeToString(),
}


@pytest.mark.parametrize("name", FILES)
async def test_any_file_with_whole_events_is_imported(embedded, tmp_path, name):
    (path := tmp_path / "saved").write_bytes(FILES[name])
    assert await imported(embedded, path) == ({"imported": 1}, "")
    assert await stored(embedded, "default", "run") == HISTORY


async def test_what_show_prints_is_imported(embedded, tmp_path):
    (path := tmp_path / "saved").write_bytes(FILES["binary"])
    await imported(embedded, path)
    for output in ("proto", "jsonl"):
        path.write_bytes((await embedded.run("show", "-w", "run", "-o", output)).stdout)
        assert await imported(embedded, path, namespace=output) == ({"imported": 1}, "")
        assert await stored(embedded, output, "run") == HISTORY
    (pack, *_) = await embedded.packs()
    packed = await pack.store.get(pack.name)
    display_only = [{"eventId": "1", "eventType": "WorkflowExecutionStarted", **FOR_DISPLAY}]
    for data, cause in (
        (FILES["binary"][:-3], "binary history that is cut short"),
        (packed[:-3], "not a whole pack"),
        (packed[:30] + b"damage" + packed[36:], "is damaged in it"),
        (json.dumps(display_only).encode(), "display model"),
    ):
        path.write_bytes(data)
        counts, said = await imported(embedded, path)
        assert counts == {"refused": 1} and cause in said


async def test_standalone_activities_in_an_export_are_passed_over(embedded, tmp_path):
    (folder := tmp_path / "temporal-workflow-history/export/prod").mkdir(parents=True)
    export = ExportedExecutions()
    export.activities.add().activity.SetInParent()
    (folder / "alone").write_bytes(alone := export.SerializeToString())
    workflows = WorkflowExecutions(items=[{"history": HISTORY}])
    (folder / "both").write_bytes(workflows.SerializeToString() + alone)
    counts, said = await imported(embedded, folder)
    assert counts == {"imported": 1} and said.count("1 standalone activities were passed") == 2
    assert await imported(embedded, folder) == ({}, "")
