"""The overview and signing in. Each page asks the archive what the API would."""

import re
from urllib.parse import parse_qs

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from histvault.errors import ServiceError, Unauthenticated
from histvault.model.record import State
from histvault.serving.api import Reader
from histvault.serving.middleware import SESSION_COOKIE
from histvault.serving.web import report_pages, run_pages, search_pages
from histvault.serving.web.charts import chart_of
from histvault.serving.web.rendering import render, stylesheet

router = APIRouter(include_in_schema=False)
for pages in (search_pages, run_pages, report_pages):
    router.routes += pages.router.routes
PUBLIC_PATHS = ("/login", "/logout", "/style.css")
_TROUBLED_SHOWN = 20
_LOST = "ArchivalState = 'RETRY_EXHAUSTED' AND archival.lost = true"
_QUERIES = {
    "lost": _LOST,
    "stuck": f"ArchivalState IN ('FAILED', 'RETRY_EXHAUSTED') AND NOT ({_LOST})",
    "waiting": "ArchivalState IN ('PENDING', 'IN_PROGRESS')",
    "troubled": "ArchivalState IN ('PENDING', 'FAILED', 'RETRY_EXHAUSTED') "
    "AND archival.error IS NOT NULL",
}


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
        troubled=(troubled := await archive.troubled_runs(None, _TROUBLED_SHOWN)),
        troubled_total=troubled and (await archive.count(_QUERIES["troubled"])).count,
        states=[State.ARCHIVED, *(state for state in State if state is not State.ARCHIVED)],
        queries=_QUERIES,
    )


@router.post("/login")
async def login(request: Request) -> Response:
    form = {
        name: values[0]
        for name, values in parse_qs((await request.body()).decode(errors="replace")).items()
    }
    token, back = form.get("token", "").strip(), form.get("back", "/")
    try:
        session = await request.app.state.context.sessions.sign_in(f"Bearer {token}")
    except Unauthenticated as error:
        return render(request, "login.html", 401, error=error, back=back)
    # Only ever to a page of ours.
    is_ours = re.match(r"/(search|grep|run|run/whole|run/download|reports)\?", back)
    reply = RedirectResponse(back if is_ours else "/", 303)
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
