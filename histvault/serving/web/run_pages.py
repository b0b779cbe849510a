"""The pages of one run."""

from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from histvault.enrich.events import Events, attributes_of, event_type
from histvault.enrich.origins import rerun_origin
from histvault.enrich.rendering import (
    event_row,
    json_text,
    labelled,
    payload_value,
    readable_event,
)
from histvault.enrich.spans import Span
from histvault.errors import BadInput, Damaged, HistvaultError, NotFound, ServiceError
from histvault.model.record import Record, State
from histvault.model.runs import RunKey
from histvault.retrieval.archive import Archive
from histvault.retrieval.history import Unparsable
from histvault.serving import api
from histvault.serving.api import Reader, Run
from histvault.serving.middleware import status_of
from histvault.serving.web.charts import timeline_of
from histvault.serving.web.rendering import render, run_link

router = APIRouter(include_in_schema=False)
EVENTS_PER_PAGE, CHILDREN_SHOWN = 100, 100
_PAYLOAD_CHARACTERS, _EVENT_CHARACTERS = 10_000, 5000
_CHILD_STARTED = event_type("CHILD_WORKFLOW_EXECUTION_STARTED")
EventId = Annotated[int, Query(ge=1, le=2**53)]


class _Excerpt(NamedTuple):
    text: str
    characters_left: int


class _Child(NamedTuple):
    key: RunKey
    span: Span


def _excerpt(value: Any, characters: int) -> _Excerpt:
    text = json_text(value, indented=True)
    return _Excerpt(text[:characters], max(0, len(text) - characters))


def _children(archive: Archive, record: Record, events: Events, spans: list[Span]) -> list[_Child]:
    """All of them, which the record may not have, and those that did not complete first."""
    started = {
        each.initiated_event_id: each for each in map(attributes_of, events.by_type[_CHILD_STARTED])
    }
    asked = {event.event_id: event for event in events.all}
    children = []
    for span in (span for span in spans if span.kind == "child"):
        request = attributes_of(asked[span.first_event_id])
        namespace = archive.linked_namespace(
            record.namespace, request.namespace or record.namespace
        )
        start = started.get(span.first_event_id)
        run_id = start.workflow_execution.run_id if start else ""
        children.append(_Child(RunKey(namespace, request.workflow_id, run_id), span))
    order = {"UNFINISHED": 1, "CANCELED": 1, "COMPLETED": 2}
    return sorted(children, key=lambda child: order.get(child.span.status, 0))


async def _contents(
    archive: Archive, record: Record, first_id: int, failures_only: bool, decode: bool
) -> dict[str, Any]:
    _, history = await archive.open_history(*record.key, decoded=decode)
    parsed = await archive.parsed(record)
    spans = await history.compute(lambda: history.spans(parsed))
    payloads = labelled(await archive.payloads(*record.key, decode=decode))
    shown: dict[str, Any] = {
        "explanation": await archive.explain(*record.key, decode=decode),
        "payloads": {name: _excerpt(each, _PAYLOAD_CHARACTERS) for name, each in payloads.items()},
        "children": await history.compute(lambda: _children(archive, record, parsed, spans)),
        "rerun_of": rerun_origin(parsed),
        "events": [],
    }
    if record.running_since and record.close_time:
        shown["bars"], shown["left_out"] = timeline_of(
            spans, record.running_since, record.close_time
        )
    positions = await history.compute(lambda: history.select(first_id, failures_only=failures_only))
    async for events in archive.events(record, history, positions[:EVENTS_PER_PAGE], decode=decode):
        shown["events"] += [
            (event_row(event), _excerpt(readable_event(event, payload_value), _EVENT_CHARACTERS))
            for event in events
        ]
    if len(positions) > EVENTS_PER_PAGE:
        shown["next_id"] = shown["events"][-1][0][0] + 1
    return shown


@router.get("/run")
async def run(
    request: Request,
    archive: Reader,
    run: Run,
    first_id: Annotated[int, Query(alias="fromEvent", ge=1, le=2**53)] = 1,
    failures_only: Annotated[bool, Query(alias="failuresOnly")] = False,
    event: EventId | None = None,
    decode: bool = False,
) -> Response:
    record = await archive.describe(*run)
    if event and "fromEvent" not in request.query_params:
        event = min(event, record.history_length or event)
        first_id = (event - 1) // EVENTS_PER_PAGE * EVENTS_PER_PAGE + 1
        address = run_link(*record.key, fromEvent=first_id, event=event, decode=decode)
        return RedirectResponse(f"{address}#event-{event}", 303)
    shown: dict[str, Any] = dict.fromkeys(
        ("explanation", "payloads", "children", "rerun_of", "bars", "left_out", "next_id")
    )
    trouble: HistvaultError | str | None = record.archival.error
    decode_error, status = None, 200
    try:
        if record.state is State.ARCHIVED:
            try:
                shown |= await _contents(archive, record, first_id, failures_only, decode)
            except (ServiceError, BadInput) as error:
                if not decode:
                    raise
                shown |= await _contents(archive, record, first_id, failures_only, False)
                decode_error = error
    except (Unparsable, Damaged, ServiceError) as error:
        trouble, status = error, 200 if isinstance(error, Unparsable) else status_of(error)
    return render(
        request,
        "run.html",
        status,
        record=record,
        holds=await archive.holds_on(record),
        trouble=trouble,
        decode_error=decode_error,
        first_id=first_id,
        opened=event,
        per_page=EVENTS_PER_PAGE,
        children_shown=CHILDREN_SHOWN,
        failures_only=failures_only,
        can_decode=bool(archive.repo.settings.codec_endpoint),
        **shown,
    )


@router.get("/run/whole")
async def whole(
    request: Request,
    archive: Reader,
    run: Run,
    part: str = "",
    event: EventId | None = None,
    decode: bool = False,
) -> Response:
    """One event, or a run's input, result or memo, however long it is."""
    record, history = await archive.open_history(*run, decoded=decode)
    value = None
    if event:
        positions = await history.compute(lambda: history.select(event, event))
        async for events in archive.events(record, history, positions, decode=decode):
            value = readable_event(events[0], payload_value)
    else:
        value = labelled(await archive.payloads(*record.key, decode=decode)).get(part)
    title = f"Event {event}" if event else part
    if value is None:
        raise NotFound(f"The {record.key} has no {title[:100].lower() or 'such part'}.")
    text = json_text(value, indented=True)
    return render(request, "whole.html", record=record, title=title, text=text, event=event)


@router.get("/run/download")
async def download(archive: Reader, run: Run, decode: bool = False) -> Response:
    record = await archive.describe(*run)
    reply = await api.history(archive, record.key, decode=decode)
    # Named after the run id, which is a UUID and so safe in a header and a file name.
    name = f"{record.run_id}{'-decoded' * decode}.json"
    reply.headers["Content-Disposition"] = f'attachment; filename="{name}"'
    return reply
