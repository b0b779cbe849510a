"""Values from payloads that the settings let into the catalog."""

import msgspec
import pytest

from histvault.analytics.sql import Scope, Tables
from histvault.enrich.payload_fields import compile_fields
from histvault.errors import BadInput
from histvault.retrieval.archive import Archive
from histvault.settings import FieldSettings
from histvault.storage.upkeep.rebuild import rebuild
from tests.histories import events_of, payload, store_events

FIELDS = {
    "Customer": ("Keyword", "input[0].customer.id"),
    "Skus": ("KeywordList", "input[0].items[].sku"),
    "Total": ("Double", "result.total"),
    "Count": ("Int", "length(input[0].items)"),
    "Due": ("Datetime", "memo.due"),
    "Whole": ("Text", "input[0].customer"),
}


def order(name, customer, total):
    asked = {"customer": {"id": customer, "card": "4111"}, "items": [{"sku": "a"}, {"sku": name}]}
    due = {"upsertedMemo": {"fields": {"due": payload("2026-05-01T02:00:00+02:00")}}}
    return events_of(
        name,
        ("WorkflowPropertiesModified", due),
        ("WorkflowExecutionCompleted", {"result": {"payloads": [payload({"total": total})]}}),
        input={"payloads": [payload(asked)]},
    )


async def test_a_rebuild_fills_in_fields_that_work_like_search_attributes(site):
    async with site.repo() as repo:
        await store_events(repo, order("x", "José", 5), order("y", 42, "19.5"))
        assert (await Archive(repo).describe("shop", "x")).search_attributes == {}
    site.configure(
        "".join(
            f'[[fields]]\nname = "{name}"\ntype = "{kind}"\npath = "{path}"\n'
            for name, (kind, path) in FIELDS.items()
        )
    )
    async with site.repo("rebuild") as repo:
        await rebuild(repo)
        for query, found in {
            "Customer = 'José'": "x",
            "Customer = '42' AND Total > 19": "y",
            "Skus = 'y' AND Count = 2 AND Due = '2026-05-01T00:00:00Z'": "y",
        }.items():
            assert [run.workflow_id async for run in Archive(repo).runs(query)] == [found]
        query = "SELECT search_attributes['Customer'] FROM runs ORDER BY 1"
        assert (await Tables(repo).query(Scope(), query)).rows == [("42",), ("José",)]
    records = await site.records()
    assert b"4111" not in msgspec.json.encode([each.search_attributes for each in records])
    assert records[0].truncated == ["fields.Whole"]


@pytest.mark.parametrize(
    ("name", "kind", "path", "cause"),
    [
        ("my field", "Int", "result", "a name is"),
        ("workflowid", "Int", "result", "another meaning"),
        ("A", "Keywrod", "result", "Did you mean 'Keyword'"),
        ("A", "Int", "result[", "not a JMESPath"),
        ("A", "Int", "customer.id", "must begin with"),
        ("A", "Int", "input.customer", "write input"),
        ("A", "Int", "size(result)", "no function size"),
    ],
)
def test_a_field_that_could_never_work_is_refused(name, kind, path, cause):
    with pytest.raises(BadInput, match=cause):
        compile_fields((FieldSettings(name, kind, path),))
