"""The pages. Each asks the archive what the API would, and hands that to a template."""

import re
from collections import defaultdict
from datetime import date
from typing import Annotated, Any
from urllib.parse import parse_qs

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from histvault.analytics import reports
from histvault.enrich.rendering import event_row, readable_event
from histvault.errors import BadInput, HistvaultError, ServiceError
from histvault.model.record import State
from histvault.model.times import now
from histvault.retrieval.history import Unparsable
from histvault.serving import api
from histvault.serving.api import Reader, Run, Searching
from histvault.serving.middleware import SESSION_COOKIE
from histvault.serving.web.charts import chart_of, timeline_of
from histvault.serving.web.rendering import render, stylesheet

router = APIRouter(include_in_schema=False)
PUBLIC_PATHS = ("/login", "/logout", "/style.css")
_RUNS_PER_PAGE, _EVENTS_PER_PAGE, _PAYLOAD_CHARACTERS = 50, 100, 2000
_QUICK_FILTERS = {
    "Failed": "ExecutionStatus = 'Failed'",
    "Timed out": "ExecutionStatus = 'TimedOut'",
    "Terminated": "ExecutionStatus = 'Terminated'",
    "SLA breached": "SlaBreached = true",
    "Retried an activity": "ActivityRetries > 0",
    "Not archived": "ArchivalState != 'ARCHIVED'",
}
_ANY_TEXT = "STARTS_WITH ''"
_EXAMPLE_OF_TYPE = {"Int": "> 0", "Double": "> 0", "Bool": "= true", "Text": "CONTAINS 'word'"}


@router.get("/")
async def overview(request: Request, archive: Reader) -> Response:
    statuses, days = await archive.status(), []
    problems = list(dict.fromkeys(problem for each in statuses for problem in each.problems))
    try:
        days = await archive.recent_days(30)
    except ServiceError:
        if not problems:
            raise
    charts = {
        name: chart_of({name: {day.date: getattr(day, name) for day in days}})
        for name in ("runs", "failures", "stored_bytes")
    }
    totals = {state: sum(each.runs[state] for each in statuses) for state in State}
    times_left = [each.seconds_left for each in statuses if each.seconds_left is not None]
    return render(
        request,
        "overview.html",
        statuses=statuses,
        totals=totals,
        problems=problems,
        lost=sum(each.lost for each in statuses),
        time_left=min(times_left, default=None),
        is_at_risk=any(each.is_at_risk for each in statuses),
        charts=charts,
        troubled=await archive.troubled_runs(None, 10),
    )


@router.get("/search")
async def search(
    request: Request, archive: Reader, search: Searching, cursor: str | None = None
) -> Response:
    found: dict[str, Any] = {"page": None, "counted": None, "error": None}
    try:
        if not re.search(r"(?i)\bgroup\s+by\s+[^'\"]+$", search.query):
            found["page"] = await archive.search(search, _RUNS_PER_PAGE, cursor)
        else:
            found["counted"] = await archive.count(search)
    except BadInput as error:
        found["error"] = error
    names = (await archive.names(search.namespaces)).described()
    by_type = _EXAMPLE_OF_TYPE | {"Datetime": f">= '{now().date()}'"}
    examples = {each.name: f"{each.name} {by_type.get(each.types[0], _ANY_TEXT)}" for each in names}
    return render(
        request,
        "search.html",
        400 if found["error"] else 200,
        search=search,
        namespaces=await archive.namespaces(),
        names=names,
        examples=examples,
        quick_filters=_QUICK_FILTERS,
        **found,
    )


@router.get("/run")
async def run(
    request: Request,
    archive: Reader,
    run: Run,
    first_id: Annotated[int, Query(alias="fromEvent", ge=1, le=2**53)] = 1,
    failures_only: Annotated[bool, Query(alias="failuresOnly")] = False,
    decode: bool = False,
) -> Response:
    record = await archive.describe(*run)
    shown: dict[str, Any] = {
        "explanation": None,
        "events": [],
        "bars": [],
        "left_out": 0,
        "next_id": None,
    }
    trouble: HistvaultError | str | None = record.archival.error
    if record.state is State.ARCHIVED:
        _, history = await archive.open_history(*record.key, decoded=decode)
        try:
            shown["explanation"] = await archive.explain(*record.key, decode=decode)
            spans = await history.compute(history.spans)
            if record.execution_time and record.close_time:
                shown["bars"], shown["left_out"] = timeline_of(
                    spans, record.execution_time, record.close_time
                )
            positions = await history.compute(
                lambda: history.select(first_id, failures_only=failures_only)
            )
            async for events in archive.events(
                record, history, positions[:_EVENTS_PER_PAGE], decode=decode
            ):
                shown["events"] += [
                    (event_row(e), readable_event(e, _PAYLOAD_CHARACTERS)) for e in events
                ]
            if len(positions) > _EVENTS_PER_PAGE:
                shown["next_id"] = shown["events"][-1][0][0] + 1
        except Unparsable as error:
            trouble = error
    return render(
        request,
        "run.html",
        record=record,
        holds=await archive.holds_on(record),
        trouble=trouble,
        first_id=first_id,
        per_page=_EVENTS_PER_PAGE,
        failures_only=failures_only,
        decode=decode,
        can_decode=bool(archive.repo.settings.codec_endpoint),
        **shown,
    )


@router.get("/run/download")
async def download(archive: Reader, run: Run) -> Response:
    record = await archive.describe(*run)
    reply = await api.history(archive, record.key)
    # Named after the run id, which is a UUID and so safe in a header and a file name.
    reply.headers["Content-Disposition"] = f'attachment; filename="{record.run_id}.json"'
    return reply


@router.get("/reports")
async def report(
    request: Request, archive: Reader, search: Searching, name: str = "workflow-types"
) -> Response:
    context, caller = request.app.state.context, request.state.caller
    asked = reports.ReportRequest(name, search.since, search.until)
    answer = await context.report(caller, asked, search.namespaces)
    series = defaultdict[str, dict[date, float]](dict)
    for day, label, value in (
        await context.report(caller, asked, search.namespaces, trend=True)
    ).rows:
        series[str(label)][day] = value or 0
    return render(
        request,
        "reports.html",
        reports=reports.REPORTS,
        name=name,
        search=search,
        namespaces=await archive.namespaces(),
        answer=answer,
        chart=chart_of(series),
    )


@router.post("/login")
async def login(request: Request) -> Response:
    form = {
        name: values[0]
        for name, values in parse_qs((await request.body()).decode(errors="replace")).items()
    }
    token = form.get("token", "").strip()
    session = await request.app.state.context.sessions.sign_in(f"Bearer {token}")
    back = form.get("back", "/")
    # Only ever to a page of ours.
    reply = RedirectResponse(back if re.match(r"/(search|run|reports)\?", back) else "/", 303)
    reply.set_cookie(
        SESSION_COOKIE,
        session,
        httponly=True,
        samesite="lax",
        secure=request.url.scheme == "https",
    )
    return reply


@router.get("/login")
async def login_again() -> Response:
    """A refused token leaves the browser at this address."""
    return RedirectResponse("/", 303)


@router.post("/logout")
async def logout(request: Request) -> Response:
    request.app.state.context.sessions.sign_out(request.cookies.get(SESSION_COOKIE, ""))
    reply = RedirectResponse("/", 303)
    reply.delete_cookie(SESSION_COOKIE)
    return reply


@router.get("/style.css")
async def style() -> Response:
    return Response(stylesheet(), media_type="text/css")
