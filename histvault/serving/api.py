"""The HTTP API. Ids travel in the query string, where any text is safe."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.responses import StreamingResponse
from temporalio.api.history.v1 import History

from histvault.analytics.answer import Answer
from histvault.analytics.reports import MAX_ROWS, REPORTS, ReportRequest
from histvault.enrich.rendering import RunPayloads, event_json, payload_value
from histvault.enrich.steps import Step
from histvault.errors import BadInput
from histvault.filters.names import SearchField
from histvault.model.close_event import CloseEvent, decode_close_event
from histvault.model.record import Record
from histvault.model.runs import MAX_ID_CHARACTERS, Json
from histvault.retrieval.archive import Archive
from histvault.retrieval.explaining import Explanation
from histvault.retrieval.grep import MAX_HITS_PER_PAGE, HitPage
from histvault.retrieval.results import Count, RunPage
from histvault.retrieval.searching import Search
from histvault.retrieval.status import NamespaceStatus
from histvault.serving.intake import MAX_EVENTS, Receipt
from histvault.storage.catalogs.base import PAGE_SIZE

router = APIRouter(prefix="/api/v1")
_REFERENCE = "#/components/schemas/{name}"
_USUAL = ReportRequest("")
_PROTOBUF = "application/x-protobuf"


class Error(Json):
    """The body of a reply to a request that failed."""

    error: str


class HistoryJson(Json):
    """Events in protobuf's JSON form, as `temporal workflow show -o json` prints them."""

    events: list[dict[str, Any]]


class ReportAnswer(msgspec.Struct, rename="camel"):
    """A report's rows, with the period that they cover and what they leave out."""

    rows: list[dict[str, Any]]
    rows_left: int
    since: datetime | None
    until: datetime | None
    notes: list[str]

    @classmethod
    def of(cls, answer: Answer) -> "ReportAnswer":
        rows = answer.as_objects()
        return cls(rows, answer.rows_left, answer.since, answer.until, list(answer.notes))


_documented: list[Any] = []


def _content(kind: Any) -> dict[str, Any]:
    _documented.append(kind)
    (schema,), _ = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
    return {"application/json": {"schema": schema}}


def schemas() -> dict[str, Any]:
    return msgspec.json.schema_components(_documented, ref_template=_REFERENCE)[1]


def returns(kind: Any, *other_types: str, status: int = 200) -> dict[str, Any]:
    """A route's documentation, from the msgspec type that it encodes."""
    content: dict[str, Any] = _content(kind) | {name: {} for name in other_types}
    meanings = {
        400: "Bad input",
        401: "No valid token",
        403: "Forbidden",
        404: "Not found",
        503: "Unavailable",
    }
    errors = {
        code: {"description": text, "content": _content(Error)} for code, text in meanings.items()
    }
    # The HTTP server itself refuses an address of over 64 KiB, in plain text.
    errors[400]["content"] = _content(Error) | {"text/plain": {}}
    return {
        "status_code": status,
        "response_model": None,
        "responses": {status: {"content": content}, **errors},
    }


def as_json(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def _notes_header(notes: Sequence[str]) -> dict[str, str]:
    """For a body that has no place for them: a JSON array of sentences."""
    return {"Histvault-Notes": json.dumps([note[:1000] for note in notes])} if notes else {}


async def _archive(request: Request) -> Archive:
    archive: Archive = request.app.state.context.archive_for(request.state.caller)
    return archive


Namespaces = Annotated[
    list[str] | None,
    Query(alias="namespace", description="By default, all that you may read.", max_length=1000),
]


async def _search(
    query: Annotated[str, Query(description="A List Filter.")] = "",
    namespaces: Namespaces = None,
    since: Annotated[
        str | None, Query(description="Closed from: a time, or an age like 7d.")
    ] = None,
    until: Annotated[str | None, Query(description="Closed before.")] = None,
) -> Search:
    # A form sends its empty fields too.
    return Search(query, [name for name in namespaces or () if name] or None, since, until)


async def _run(
    namespace: Annotated[str, Query(min_length=1, max_length=MAX_ID_CHARACTERS)],
    workflow_id: Annotated[
        str, Query(alias="workflowId", min_length=1, max_length=MAX_ID_CHARACTERS)
    ],
    run_id: Annotated[
        str | None, Query(alias="runId", description="By default, the latest.")
    ] = None,
) -> tuple[str, str, str | None]:
    return namespace, workflow_id, run_id


Reader = Annotated[Archive, Depends(_archive)]
Searching = Annotated[Search, Depends(_search)]
Run = Annotated[tuple[str, str, str | None], Depends(_run)]
Decode = Annotated[bool, Query(description="Decode payloads through the codec server.")]


def _event_number(alias: str, description: str) -> Any:
    return Query(alias=alias, ge=1, le=2**53, description=description)


@router.get("/runs", **returns(RunPage))
async def search(
    archive: Reader,
    search: Searching,
    limit: Annotated[int, Query(ge=1, le=PAGE_SIZE)] = 100,
    cursor: Annotated[str | None, Query(description="The last page's nextCursor.")] = None,
) -> Response:
    """Records that match a filter, newest first unless it has ORDER BY."""
    return as_json(await archive.search(search, limit, cursor))


@router.get("/count", **returns(Count))
async def count(archive: Reader, search: Searching) -> Response:
    """How many runs match a filter, which may end in GROUP BY."""
    return as_json(await archive.count(search))


@router.get("/run", **returns(Record))
async def record(archive: Reader, run: Run) -> Response:
    """One run's record. It has `notes` if its history is incomplete or a later run is waiting."""
    return as_json(await record_with_notes(archive, run))


async def record_with_notes(archive: Archive, run: tuple[str, str, str | None]) -> dict[str, Any]:
    found = await archive.describe(*run)
    notes = await archive.caveats_on(found)
    return {**msgspec.to_builtins(found), **({"notes": notes} if notes else {})}


@router.get("/grep", **returns(HitPage))
async def grep(
    archive: Reader,
    search: Searching,
    text: Annotated[str, Query(description="What to find in payloads and failures.")],
    ignore_case: Annotated[bool, Query(alias="ignoreCase")] = False,
    word: Annotated[bool, Query(description="Only as a whole word.")] = False,
    regex: Annotated[bool, Query(description="The text is a regular expression.")] = False,
    decode: Decode = False,
    limit: Annotated[int, Query(ge=1, le=MAX_HITS_PER_PAGE)] = 100,
    cursor: Annotated[str | None, Query(description="The last page's nextCursor.")] = None,
) -> Response:
    """Events that hold a text. A page ends after 10 seconds; go on while it has a nextCursor."""
    finding = await archive.grep(
        text, search, ignore_case=ignore_case, word=word, regex=regex, decode=decode
    )
    return as_json(await finding.page(limit, cursor))


@router.get("/run/payloads", **returns(RunPayloads))
async def payloads(archive: Reader, run: Run, decode: Decode = False) -> Response:
    """A run's input, result, memo and summary, as the JSON that they hold."""
    return as_json(await archive.payloads(*run, decode=decode))


@router.get("/run/steps", **returns(list[Step]))
async def steps(
    archive: Reader,
    run: Run,
    detailed: Annotated[bool, Query(description="With inputs and results.")] = False,
    decode: Decode = False,
) -> Response:
    """A run's activities, children, timers, signals and updates, and last the run itself."""
    show = payload_value if detailed else None
    return as_json(await archive.steps(*run, decode=decode, show=show))


@router.get("/run/history", **returns(HistoryJson, _PROTOBUF))
async def history(
    archive: Reader,
    run: Run,
    format: Literal["json", "proto"] = "json",
    first_id: Annotated[int | None, _event_number("fromEvent", "The first event id.")] = None,
    last_id: Annotated[int | None, _event_number("toEvent", "The last event id.")] = None,
    last: Annotated[int | None, _event_number("last", "Only the last so many.")] = None,
    failures_only: Annotated[bool, Query(alias="failuresOnly")] = False,
    decode: Decode = False,
) -> Response:
    """A run's events, streamed. As `proto` they are the bytes that Temporal sent."""
    found, stored = await archive.open_history(*run, decoded=decode)
    told = _notes_header(await archive.caveats_on(found))
    if format == "proto" and not (first_id or last_id or last or failures_only or decode):
        return Response(stored.data, headers=told, media_type=_PROTOBUF)
    positions = await stored.compute(lambda: stored.select(first_id, last_id, last, failures_only))
    if format == "proto" and not decode:
        return Response(stored.encoded(positions), headers=told, media_type=_PROTOBUF)

    async def encoded() -> AsyncIterator[bytes]:
        opening = b'{"events":['
        async for events in archive.events(found, stored, positions, decode=decode):
            if format == "proto":
                yield History(events=events).SerializeToString()
            else:
                yield opening + msgspec.json.encode(list(map(event_json, events)))[1:-1]
                opening = b","
            await asyncio.sleep(0)
        yield b"" if format == "proto" else opening.rstrip(b",") + b"]}"

    # Taken now, so that an error in it still gets its status code.
    first = await anext(chunks := encoded())

    async def body() -> AsyncIterator[bytes]:
        yield first
        async for chunk in chunks:
            yield chunk

    return StreamingResponse(
        body(), headers=told, media_type=_PROTOBUF if format == "proto" else "application/json"
    )


@router.get("/run/explanation", **returns(Explanation))
async def explanation(archive: Reader, run: Run, decode: Decode = False) -> Response:
    """Why a run ended as it did, and where its time went."""
    return as_json(await archive.explain(*run, decode=decode))


@router.get("/status", **returns(list[NamespaceStatus]))
async def status(archive: Reader, namespaces: Namespaces = None) -> Response:
    """Runs by archival state, and the time left before retention."""
    return as_json(await archive.status(namespaces))


@router.get("/fields", **returns(list[SearchField]))
async def fields(archive: Reader, namespaces: Namespaces = None) -> Response:
    """What filters can name."""
    return as_json((await archive.names(namespaces)).described())


@router.get("/reports/{name}", **returns(list[dict[str, Any]] | ReportAnswer))
async def report(
    request: Request,
    name: Annotated[str, Path(description=f"One of {', '.join(REPORTS)}.")],
    namespaces: Namespaces = None,
    since: str | None = None,
    until: str | None = None,
    limit: int = MAX_ROWS,
    price: float = _USUAL.price,
    threshold: int = _USUAL.threshold,
    min_wait: Annotated[str, Query(alias="minWait")] = _USUAL.min_wait,
    system: Annotated[bool, Query(description="Also count Temporal's own workflows.")] = False,
    format: Literal["rows", "object"] = "rows",
) -> Response:
    """The rows of `histvault report`.

    The headers Histvault-Rows-Left and Histvault-Notes say what they leave out. As an `object`,
    the body says so too.
    """
    asked = ReportRequest(name, since, until, limit, price, threshold, min_wait, system)
    answer = await request.app.state.context.report(request.state.caller, asked, namespaces)
    reply = as_json(answer.as_objects() if format == "rows" else ReportAnswer.of(answer))
    reply.headers.update(
        {"Histvault-Rows-Left": str(answer.rows_left), **_notes_header(answer.notes)}
    )
    return reply


@router.post(
    "/close-events",
    **returns(list[Receipt], status=202),
    openapi_extra={
        "requestBody": {"required": True, "content": _content(CloseEvent | list[CloseEvent])}
    },
)
async def close_events(
    request: Request,
    wait: Annotated[float, Query(ge=0, le=60, description="Seconds to wait for final states.")] = 0,
) -> Response:
    """Ask for runs to be archived. Needs the `write` role in their namespaces."""
    try:
        body = (await request.body()).decode("utf-8-sig").strip()
        items = msgspec.json.decode(
            body if body[:1] == "[" else f"[{body}]", type=list[msgspec.Raw]
        )
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"The body is not JSON: {error}") from None
    if not 0 < len(items) <= MAX_EVENTS:
        raise BadInput(f"Send 1 to {MAX_EVENTS} close events at a time.")
    settings = request.app.state.context.settings
    events = [decode_close_event(bytes(item)).renamed(settings.archive_as) for item in items]
    namespaces = sorted({event.namespace for event in events})
    request.state.caller.narrow("close events", namespaces, need="write", runs=len(events))
    return as_json(await request.app.state.context.intake.accept(events, wait), 202)
