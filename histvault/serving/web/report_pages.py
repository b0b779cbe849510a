"""The page of reports."""

from collections import defaultdict
from datetime import date
from typing import Any

from fastapi import APIRouter, Request, Response

from histvault.analytics.reports import REPORTS, ReportRequest
from histvault.errors import BadInput
from histvault.serving.api import Reader
from histvault.serving.web.charts import chart_of
from histvault.serving.web.forms import Asked, Form, scope_of
from histvault.serving.web.rendering import link, render, run_link
from histvault.serving.web.search_box import quoted

router = APIRouter(include_in_schema=False)
_USUAL = ReportRequest("workflow-types")
# The columns that a row is grouped by, with their names in a filter.
_FIELD_OF_COLUMN = {
    "workflow_type": "WorkflowType",
    "activity_type": "activityTypes",
    "task_queue": "TaskQueue",
    "sdk_name": "sdkName",
    "sdk_version": "sdkVersion",
    "version": "workerVersions",
}


def _links(row: dict[str, Any], form: Form) -> dict[str, str]:
    """By column: where its cell leads."""
    conditions = {
        column: f"{name} = {quoted(row[column])}"
        for column, name in _FIELD_OF_COLUMN.items()
        if isinstance(row.get(column), str)
    }
    query = " AND ".join(conditions.values())
    links = dict.fromkeys(conditions, link("/search", **form.parameters(query=query, chip=None)))
    if isinstance(day := row.get("day"), date):
        links["day"] = link("/search", namespace=form.namespaces, since=day, until=day)
    if row.get("workflow_id") and row.get("run_id"):
        links["workflow_id"] = run_link(row["namespace"], row["workflow_id"], row["run_id"])
    return links


def _number(label: str, text: str, kind: Any, usual: float) -> Any:
    try:
        return kind(text) if text.strip() else usual
    except ValueError:
        raise BadInput(f"{label} must be a number, not {text[:100]!r}.") from None


@router.get("/reports")
async def report(
    request: Request,
    archive: Reader,
    form: Asked,
    name: str = _USUAL.name,
    limit: str = "",
    price: str = "",
    system: bool = False,
) -> Response:
    context, caller = request.app.state.context, request.state.caller
    scope, answer, chart = await scope_of(archive, form), None, None
    try:
        if not scope["error"]:
            search = form.search("")
            asked = ReportRequest(
                name,
                search.since,
                search.until,
                _number("The number of rows", limit, int, _USUAL.limit),
                _number("The price", price, float, _USUAL.price),
                system=system,
            )
            answer = await context.report(caller, asked, search.namespaces)
            series = defaultdict[str, dict[date, float]](dict)
            for day, label, value in (
                await context.report(caller, asked, search.namespaces, trend=True)
            ).rows:
                series[str(label)][day] = value or 0
            # A day without runs has none of them, but it has no duration, not one of zero.
            chart = chart_of(series, gaps_are_zero=REPORTS[name].trend.unit != "ms")
    except BadInput as error:
        scope["error"], answer = error, None
    return render(
        request,
        "reports.html",
        400 if scope["error"] else 200,
        reports=REPORTS,
        name=name,
        limit=limit or _USUAL.limit,
        price=price or f"{_USUAL.price:g}",
        system=system,
        answer=answer,
        rows=[(row, _links(row, form)) for row in answer.as_objects()] if answer else [],
        chart=chart,
        **scope,
    )
