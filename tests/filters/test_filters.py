"""The filter language: its errors, and the same runs from both catalogs and from Temporal."""

import asyncio
import random
import secrets
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from temporalio.api.failure.v1 import Failure
from temporalio.service import RPCError

from dev.samples import create_namespace
from dev.scripted import complete, fail, scripted_run
from histvault import Archive
from histvault.errors import BadInput
from histvault.filters.fields import WORKFLOW_ID
from histvault.filters.language import parse_query
from histvault.filters.names import Names
from histvault.filters.tree import Field, all_of, is_in
from histvault.retrieval.searching import Search, caveats
from histvault.storage.catalogs.base import Write
from tests.storage.test_catalogs import record_of
from tests.support import NOON, made_up_history, made_up_key, store_runs, wait_until_listed
from tests.zoo import ATTRIBUTES, declared, untyped

VALUES = {
    "Tier": ["gold", "golden", "silver", "a b", "it's", "é🙂", "100%", "a_c"],
    "Count": [-3, 0, 7, 2**40],
    # This server cannot parse a negative fraction in a filter; other tests cover those.
    "Score": [-2, 0.0, 1.25, 2.5, 1000000.5],
    "Flag": [True, False],
    "Due": ["2025-12-31T20:00:00Z", "2026-01-01T01:00:00+05:30", "2026-06-01T00:00:00.25Z"],
    "Tags": ["red", "green", "blue"],
    "Notes": ["quick", "brown", "fox", "lazy"],
}


def parse(text):
    async def names():
        return Names([Field("Amount", "Double", True), Field("Notes", "Text", True)])

    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(parse_query(text, names))
    finally:
        loop.close()


def literal(value):
    if isinstance(value, str):
        return "'{}'".format(value.replace("\\", "\\\\").replace("'", "\\'"))
    return str(value).lower()


@pytest.mark.parametrize(
    ("text", "position", "advice"),
    [
        ("StartTime = true", 13, "a time in quotes"),
        ("WorkflowId LIKE 'a%'", 12, "STARTS_WITH"),
        ("WorkflowTyp = 'a'", 1, "Did you mean 'WorkflowType'"),
        ("Amount > 1 AND amont < 2", 16, "Did you mean 'Amount'"),
        ("ExecutionStatus = 'Faild'", 19, "Did you mean 'Failed'"),
        ("ExecutionStatus = Failed", 19, "in quotes: 'Failed'"),
        ("CloseTime > 2026-03-01", 13, "in quotes: '2026-03-01'"),
        ("CloseTime > '01/03/2026'", 13, "2026-03-01"),
        ("WorkflowId = 'a' & Amount > 1", 18, "Write AND"),
        ("WorkflowId = 'open", 14, "never closed"),
        ("WorkflowId = 'a' AND", 21, "ends early"),
        ("WorkflowId = null", 14, "IS NULL"),
        ("Amount BETWEN 1 AND 2", 8, "Did you mean 'BETWEEN'"),
        ("Notes > 'a'", 1, "no order"),
        ("Amount CONTAINS '1'", 1, "texts and keywords"),
        ("CloseTime = '2026-01-01' AND SearchPrecision = 'Week'", 48, "Day, Hour"),
        ("ORDER BY ActivityType", 10, "cannot be ordered"),
    ],
)
def test_a_bad_filter_gets_its_position_and_advice(text, position, advice):
    with pytest.raises(BadInput, match=f"position {position}: .*{advice}"):
        parse(text)


@pytest.mark.parametrize(
    "text", [" OR ".join(["Amount = 1"] * 201), "NOT " * 5000 + "Amount = 1", "x" * 100_001]
)
def test_limits_are_stated(text):
    with pytest.raises(BadInput, match="limit"):
        parse(text)


@given(st.text())
def test_any_text_can_be_quoted(text):
    expected = all_of(is_in(WORKFLOW_ID, text))
    assert parse(f"WorkflowId = {literal(text)}").where == expected
    assert (
        parse('`WorkflowId`="{}"'.format(text.replace("\\", "\\\\").replace('"', '""'))).where
        == expected
    )


WORDS = "WorkflowId Amount Notes CloseTime ( ) , = != < AND OR NOT IN BETWEEN IS NULL 'a' '2026-01-01' 1e999 -1 true ORDER GROUP BY ` \0"


@given(st.lists(st.sampled_from(WORDS.split()) | st.text(max_size=3), max_size=10))
def test_no_text_raises_anything_but_bad_input(words):
    try:
        assert parse(" ".join(words)).where is not None
    except BadInput as error:
        assert "position" in str(error)


@pytest.fixture(scope="module")
async def varied(stack):
    client = await create_namespace(
        stack.temporal.address, f"varied-{secrets.token_hex(4)}", declared(ATTRIBUTES)
    )
    chance = random.Random(7)
    for number in range(60):
        values = {name: chance.choice(choices) for name, choices in VALUES.items()}
        values["Tags"] = chance.sample(VALUES["Tags"], chance.randint(1, 3))
        values["Notes"] = " ".join(chance.sample(VALUES["Notes"], 2))
        attributes = untyped(
            **{k: msgspec.json.encode(v) for k, v in values.items() if chance.random() < 0.7}
        )
        ending = fail(Failure(message="no")) if number % 3 else complete()
        kind = {"name": chance.choice(["pay", "payout", "ship"])}
        await scripted_run(
            client, f"id-{number}", [[ending]], search_attributes=attributes, workflow_type=kind
        )
    await wait_until_listed(client, 60)
    return client


SPELLINGS = [
    *(
        f"ExecutionStatus {test} {status}"
        for test in ("=", "!=")
        for status in (
            *range(9),
            *("'Failed'", "'WORKFLOW_EXECUTION_STATUS_FAILED'", "'Unspecified'", "'Paused'"),
            *("'WORKFLOW_EXECUTION_STATUS_RUNNING'", "'ContinuedAsNew'", '"Completed"'),
        )
    ),
    *(
        f"ExecutionDuration {test} '{duration}'"
        for test in "<>"
        for duration in [
            "0",
            "5000000",
            "-1",
            "-1.5h",
            "+9ms",
            "9000us",
            "9000µs",
            "9000μs",
            "9000000ns",
            ".009s",
            "1.s",
            "1d",
            "0.5d",
            "1h2m3s4ms",
            "0:0:1",
            "100:00:00",
        ]
    ),
    *(f"{name} IS NULL" for name in ("ScheduledById", "TemporalScheduledById", "ChangeVersion")),
    *(f"{name} IS NOT NULL" for name in ("TemporalWorkflowId", "BatcherUser", "SchedulePaused")),
    *("ScheduledStartTime > 0", "WorkerDeployment = 'a'", "ReportedProblems = 'a'", "`Count` > 0"),
    *(
        "ScheduleId = 'a'",
        "ScheduleId != 'a'",
        "TemporalScheduleId = 'id-3'",
        "TemporalTier = 'gold'",
    ),
    *("Count = - 3", "Count = +7", "Count < 7.5", "Score > 1e3", "Score > .5", "Count = 007"),
    *("Flag = TRUE", "Count <> 7", "not (Count = 7) and Count is not null", "((Count = 7))"),
    *("Count > 0 && Flag = true", "Count > 0 || Flag = true", "Count > 0;", "Count>0/* why */"),
    *("Count > 0 -- why", "Count > 0 # why", "Count > 0 // why", "Count\n>\t0"),
    *("Tier = 'it''s'", 'Tier = "it\'s"', "Tier starts_with ''", "Tier IN ('gold')"),
    *(
        "Notes = 'quick.brown'",
        "Notes = 'fox-lazy quick'",
        "Notes = 'QUICK'",
        "Notes != 'fox.lazy'",
    ),
    *("CloseTime > 0", "CloseTime > -1", "StartTime < '2100-01-01T00:00:00.123456789+01:00'"),
]


def random_filter(chance, values, depth=0):
    if depth < 3 and chance.random() < 0.45:
        parts = [random_filter(chance, values, depth + 1) for _ in range(chance.randint(2, 3))]
        return f"({chance.choice([' AND ', ' or ']).join(parts)})"
    name = chance.choice(list(values))
    one, other = (literal(chance.choice(values[name])) for _ in range(2))
    forms = [f"= {one}", f"!= {one}", "IS NULL", "is not null"]
    if name == "Due":
        # This server compares a custom time as text, which is right only for different days.
        one, other = (
            f"'{chance.choice(['2025-01-01', '2026-03-01', '2027-01-01'])}T00:00:00Z'"
            for _ in range(2)
        )
        forms = forms[2:]
    elif name not in ("Notes", "Flag"):
        forms += [f"IN ({one}, {other})", f"NOT IN ({one}, {other})"]
    if name not in ("Notes", "Flag", "Tags", "ExecutionStatus"):
        forms += [f"{operator} {one}" for operator in ("<", "<=", ">", ">=")]
        forms += [f"BETWEEN {one} AND {other}", f"NOT BETWEEN {one} AND {other}"]
    if name in ("Tier", "WorkflowId", "WorkflowType"):
        prefix = literal(chance.choice(values[name])[: chance.randint(1, 4)])
        forms += [f"STARTS_WITH {prefix}", f"NOT STARTS_WITH {prefix}"] * 2
    return f"{name} {chance.choice(forms)}"


async def test_generated_filters_find_the_same_runs_as_temporal(site, varied):
    await site.archive(varied.namespace)
    runs = [run async for run in varied.list_workflows()]
    values = VALUES | {
        "Notes": [*VALUES["Notes"], "lazy fox"],
        "WorkflowId": [run.id for run in runs],
        "WorkflowType": ["pay", "payout", "ship"],
        "ExecutionStatus": ["Completed", "Failed", "Running", "TimedOut"],
        "CloseTime": [run.close_time.isoformat() for run in runs],
        "StartTime": [run.start_time.isoformat() for run in runs],
        "ExecutionDuration": [run.raw_info.execution_duration.ToNanoseconds() for run in runs]
        + ["3ms"],
        "HistoryLength": [4, 5, 6],
        "RootWorkflowId": ["id-3"],
        "ParentWorkflowId": ["id-3"],
    }
    chance, sizes, differences, refused = random.Random(1), set(), [], []
    async with site.repo("read") as repo:
        nanos = [f"CloseTime >= {run.raw_info.close_time.ToNanoseconds()}" for run in runs[:3]]
        for query in [*SPELLINGS, *nanos, *(random_filter(chance, values) for _ in range(300))]:
            try:
                theirs = [run.id async for run in varied.list_workflows(query)]
            except RPCError:
                assert query in SPELLINGS
                refused.append(query)
                continue
            ours = [record.workflow_id async for record in Archive(repo).runs(query)]
            if ours != theirs or (await Archive(repo).count(query)).count != len(theirs):
                differences.append(f"{query}: {len(ours)} here, {len(theirs)} there")
            sizes.add(len(theirs))
    assert not differences, "\n".join(sorted(differences, key=len)[:12])
    assert len(sizes) > 30 and len(refused) < 10, refused


@pytest.mark.parametrize(
    "order",
    [
        "Score",
        "Tier DESC, Count",
        "Due desc",
        "Flag, RootCause DESC",
        "CloseTime ASC",
        "archival.dueAt",
        "StartTime desc",
    ],
)
async def test_any_order_pages_alike_in_both_catalogs(embedded, cluster, varied, order):
    found = []
    for each in (embedded, cluster):
        await each.archive(varied.namespace)
        async with each.repo("read") as repo:
            archive, cursor, ids = Archive(repo), None, []
            while not ids or cursor:
                page = await archive.search(f"ORDER BY {order}", 7, cursor)
                ids, cursor = ids + [run.workflow_id for run in page.runs], page.next_cursor
            whole = (await archive.search(f"ORDER BY {order}")).runs
        assert ids == [run.workflow_id for run in whole] and len(set(ids)) == 60
        found.append(ids)
    assert found[0] == found[1]
    if order == "Score":
        scores = [run.search_attributes.get("Score", 1e99) for run in whole]
        assert scores == sorted(scores)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("ActivityId = 'slow'", "busy"),
        (
            "ActivityType = 'flaky' AND MaxActivityAttempt >= 3 AND SdkName = 'temporal-python'",
            "busy",
        ),
        ("FailedActivityType = 'charge' AND PayloadsEncoded = false", "failed parent/child/child"),
        ("FailureMessage CONTAINS 'Bank said NO to the card'", "failed"),
        ("FailureMessage CONTAINS 'said bank'", ""),
        ("FailureType = 'TryAgain' OR Attempt > 1 AND Status = 'completed'", "reused reused"),
        (
            "ParentWorkflowId IS NOT NULL AND RootWorkflowId = 'parent'",
            "parent/child parent/child/child",
        ),
        ("WorkflowId STARTS_WITH 'INV'", ""),
        ("WorkflowId STARTS_WITH \u2018inv\u2019", "inv%2F7 inv/7"),
        ("Tier = 3 OR Tier = 'gold'", "other-type upsert"),
        ("Born < '0002-01-01' AND Due = '9999-12-31' AND Notes = 'json'", "upsert"),
        (
            "Score > -1.5 AND Score < 0 AND CloseTime BETWEEN '0001-01-01' AND '9999-12-31'",
            "upsert",
        ),
        ("WorkflowId CONTAINS 'NV/' OR WorkflowId CONTAINS '?'", "inv/7 q#1?z"),
        ("RootCause CONTAINS 'no to the card' OR Tags CONTAINS 'lu'", "failed upsert"),
        ("FailureMessage CONTAINS 'a b' AND RootCause CONTAINS 'b' AND RootCause != 'a'", "nul"),
        ("WorkflowTypeName = 'Busy'", "busy"),
        ("ArchivalState = 'Failed' OR SlaBreached = true", ""),
    ],
)
async def test_what_temporal_cannot_search(zoo_site, query, expected):
    async with zoo_site.repo("read") as repo:
        assert (
            sorted([run.workflow_id async for run in Archive(repo).runs(query)]) == expected.split()
        )


async def test_counts_are_grouped_by_any_keyword(zoo_site, zoo):
    query = "FailedActivityType IS NOT NULL OR WorkflowId = 'busy' GROUP BY ActivityType, PayloadsEncoded"
    counted = await zoo_site.json("count", "-n", zoo.namespace, "-q", query)
    groups = {tuple(group["values"].values()): group["count"] for group in counted["groups"]}
    assert (counted["count"], groups) == (
        4,
        {("charge", False): 2, ("charge", True): 1, ("nap", False): 1, ("flaky", False): 1},
    )
    tags = await zoo_site.json(
        "count", "-n", zoo.namespace, "-q", "WorkflowId = 'upsert' GROUP BY Tags"
    )
    assert [group["values"]["Tags"] for group in tags["groups"]] == ["blue", "red"]


async def test_times_dates_and_erasure_by_filter(site):
    new_year, hour = datetime(2026, 1, 1, tzinfo=UTC), timedelta(hours=1)
    closes = [
        new_year - 6 * hour,
        new_year - 5 * hour,
        new_year + 23 * hour,
        datetime.now(UTC) - hour,
    ]
    async with site.repo() as repo:
        await store_runs(
            repo,
            {made_up_key(n): made_up_history(made_up_key(n), at) for n, at in enumerate(closes)},
        )

    async def found(*arguments):
        return [int(run["workflowId"][-1]) for run in await site.json("list", *arguments)]

    assert await found() == await found("-q", "") == await found("-q", " ") == [3, 2, 1, 0]
    assert await found(
        "-q", "CloseTime BETWEEN '2025-12-31T23:00:00+05:30' AND '2026-01-01T00:00:00+05:30'"
    ) == [0]
    assert (
        await found("-q", "CloseTime = '2026-01-01'")
        == await found("--since", "2026-01-01", "--until", "7d")
        == [2]
    )
    assert await found("--since", "7d") == [3]
    assert "--query" in (await site.run("erase", "-q", " ", "--yes", code=2)).err
    await site.run("erase", "-q", "CloseTime <= '2025-12-31'", "--yes", code=1)
    await site.run("erase", "-n", "shop", "-q", "CloseTime <= '2025-12-31'", "--yes")
    assert await found() == [3, 2]
    audit = (site.folder / "data/audit.jsonl").read_text()
    assert made_up_key(0).digest in audit and "made-up" not in audit


async def test_phrases_without_spaces_and_native_archivals_precision(site):
    messages = ["支付失败余额不足", "error 余额 不足 twice", "org.acme.Billing"]
    records = [
        record_of(made_up_key(n), failure_messages=[text], close_time=NOON + timedelta(minutes=n))
        for n, text in enumerate(messages)
    ]
    expected = {
        "FailureMessage CONTAINS '余额不足'": [0],
        "FailureMessage CONTAINS '额 不'": [1],
        "FailureMessage CONTAINS 'error 余'": [1],
        "FailureMessage CONTAINS 'rror 余'": [],
        "FailureMessage = 'org.other.Shipping'": [],
        "FailureMessage = 'org.acme twice'": [2, 1],
        "CloseTime = '2026-03-01T12:01:30Z' AND SearchPrecision = 'Minute'": [1],
        "SearchPrecision = 'Day' AND CloseTime = '2026-03-01T00:01:30Z'": [2, 1, 0],
    }
    async with site.repo() as repo:
        await repo.catalog.swap([Write(record.key.digest, None, record) for record in records])
        await repo.catalog.refresh()
        for query, numbers in expected.items():
            found = [int(run.workflow_id[-1]) async for run in Archive(repo).runs(query)]
            assert found == numbers, query
        assert await caveats(repo, Search("BuildIds = 'a' AND WorkflowId != 'made-up-0'")) == [
            "2 runs could not be searched, because they were archived without Temporal's listing."
        ]


async def test_a_search_of_messages_says_how_many_are_encoded(zoo_site):
    async with zoo_site.repo("read") as repo:
        (caveat,) = await caveats(repo, Search("FailureMessage CONTAINS 'bank'"))
        assert caveat.startswith("1 run could not") and "codec" in caveat
        assert not await caveats(repo, Search("FailureType = 'BankRefusal'"))
