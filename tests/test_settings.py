import json
import os
from datetime import timedelta

import pytest

from histvault.errors import BadInput
from histvault.model.close_event import CloseEvent, decode_close_event
from histvault.model.rules import Policy
from histvault.model.runs import Status
from histvault.model.times import parse_duration, parse_time
from histvault.settings import load_settings
from tests.support import NOON, made_up_key


@pytest.fixture
def load(tmp_path):
    def load(toml, encoding="utf-8", **flags):
        (tmp_path / "h.toml").write_bytes(toml.encode(encoding))
        settings = load_settings(tmp_path / "h.toml", **flags)
        Policy(settings.rules or ()).require_stores(settings.store_locations)
        return settings

    return load


def test_flags_beat_variables_which_beat_the_file(load):
    os.environ.update(
        HISTVAULT_BATCH_SIZE=" 20 ", HISTVAULT_CONCURRENCY="2", HISTVAULT_KAFKA_TLS="Yes"
    )
    os.environ.update(
        HISTVAULT_NAMESPACES="a, b", HISTVAULT_SERVICE_HOST="10.0.0.1", HISTVAULT_STORE=""
    )
    settings = load("max_rps = 1\nbatch_size = 1\nconcurrency = 1", concurrency="3")
    assert (settings.max_rps, settings.batch_size, settings.concurrency) == (1, 20, 3)
    assert (settings.kafka_tls, settings.namespaces) == (True, ["a", "b"])


def test_paths_in_a_file_are_relative_to_it_however_it_was_saved(load, tmp_path):
    assert load('data_dir = "here"\r\n', "utf-8-sig").catalog_location == str(
        tmp_path / "here/catalog.sqlite"
    )
    with pytest.raises(BadInput, match="UTF-8"):
        load('data_dir = "here"', "utf-16")


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("max_rsp = 5", "Did you mean 'max_rps'"),
        ('[[rules]]\nworkflowtype = "A"', "rule 1 .* Did you mean 'workflow_type'"),
        ("[[rules]]\nmax_rps = 5", "belongs at the top"),
        ("max_rps = -1", "`max_rps` in .*>= 0"),
        ("max_rps = ", "line 1|end of document"),
        ('catalog = "localhost:9200"', "neither a path nor a URL"),
        ('[[rules]]\nstatus = "Faild"', "Rule 1.* Did you mean 'Failed'"),
        ('[[rules]]\ndelay = "7"', "not a duration"),
        ('[[rules]]\nkeep = "1y6m"', "minutes or months"),
        ('[[rules]]\nkeep = "0d"', "every run at once"),
        ('[[rules]]\nnamespace = "shop,billing"', "as a list"),
        ('[[rules]]\nkeep = "1d"\n[[rules]]\nworkflow_type = "P*"\nkeep = "7y"', "never applies"),
        ('[[rules]]\nkeep = "6m"', "minutes or months"),
        ('[[rules]]\nkeep = "6 months"', "not a duration"),
        ('[stores]\ncold = "c"\n[[rules]]\nstore = "colt"', "Did you mean 'cold'"),
    ],
)
def test_mistakes_are_named(load, toml, message):
    with pytest.raises(BadInput, match=message):
        load(toml)


def test_a_misspelt_variable_is_refused():
    os.environ["HISTVAULT_KAFKA_BROKER"] = "localhost:9092"
    with pytest.raises(BadInput, match="Did you mean 'HISTVAULT_KAFKA_BROKERS'"):
        load_settings()


def test_the_first_matching_rule_wins(load):
    policy = Policy(
        load("""
        [[rules]]
        workflow_type = "Pay*"
        status = ["failed", "TimedOut"]
        [[rules]]
        namespace = ["shop", "shop-*"]
        delay = "7 days"
        """).rules
    )
    assert policy.rule_for("shop", "Payment", Status.FAILED).delay is None
    assert policy.rule_for("shop-eu", "Payment", Status.COMPLETED).delay == timedelta(days=7)
    assert policy.rule_for("other", "Payment", Status.COMPLETED).delay is None


def test_times_and_durations_as_people_type_them():
    assert parse_duration("1h 30min") == parse_duration("1.5H") == parse_duration(" 90m ")
    assert parse_time("2026-03-01 17:30+05:30") == parse_time("2026-03-01t12:00:00z") == NOON
    with pytest.raises(BadInput):
        parse_time("01/03/2026")


def test_close_events_survive_bad_hints_and_other_spellings():
    key = made_up_key(10)
    fields = {
        "namespace": key.namespace,
        "workflowId": key.workflow_id,
        "runId": key.run_id.upper(),
        "status": "WORKFLOW_EXECUTION_STATUS_TIMED_OUT",
        "closeTime": "yesterday",
        "historyLength": "11",
        "historySizeBytes": 0,
        "somethingNew": [1],
    }
    event = decode_close_event(json.dumps(fields).encode("utf-8-sig"))
    assert event == CloseEvent(*key, status=Status.TIMED_OUT, history_length=11)


@pytest.mark.parametrize(
    "message", [b"", b"[]", b"null", b"[" * 60_000, b'{"namespace": "\\ud800"}']
)
def test_other_messages_are_not_close_events(message):
    with pytest.raises(BadInput):
        decode_close_event(message)
