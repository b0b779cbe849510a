"""The pages that find runs: by their records, and by what is in their payloads."""

import re
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from histvault.errors import BadInput, CatalogIncomplete, ServiceError
from histvault.filters import fields
from histvault.filters.names import SearchField
from histvault.filters.tree import all_of, is_in
from histvault.model.listing import LISTED_TYPES
from histvault.model.record import Record, State
from histvault.model.times import now
from histvault.retrieval.archive import Archive
from histvault.retrieval.results import Count
from histvault.retrieval.searching import Search, unfilled_fields
from histvault.serving.api import Reader
from histvault.serving.middleware import status_of
from histvault.serving.web import search_box
from histvault.serving.web.forms import CHIPS, UNARCHIVED, Asked, Form, scope_of
from histvault.serving.web.rendering import link, render

router = APIRouter(include_in_schema=False)
RUNS_PER_PAGE, GROUPS_PER_PAGE, HITS_PER_PAGE = 50, 500, 50
_RUNS_BESIDE, _PAGES_BACK = 10, 10
_ANY_TEXT = "STARTS_WITH ''"
_EXAMPLE_OF_TYPE = {"Int": "> 0", "Double": "> 0", "Bool": "= true", "Text": "CONTAINS 'word'"}
_NOT_ARCHIVED = is_in(fields.STATE, *(s for s in State if s not in (State.ARCHIVED, State.ERASED)))
Offset = Annotated[int, Query(ge=0, le=2**53)]


@dataclass
class _Found:
    total: int = 0
    runs: list[Record] = field(default_factory=list)
    next_cursor: str | None = None
    counted: Count | None = None
    notes: list[str] = field(default_factory=list)
    # Beside the list: the runs of just this id, and those that match and are not archived.
    exact: list[Record] = field(default_factory=list)
    unarchived: list[Record] = field(default_factory=list)
    unarchived_total: int = 0
    # The filter that plain words stood for.
    meaning: str = ""


def _examples(names: list[SearchField]) -> dict[str, str]:
    by_type = _EXAMPLE_OF_TYPE | {"Datetime": f">= '{now().date()}'"}
    return {each.name: f"{each.name} {by_type.get(each.types[0], _ANY_TEXT)}" for each in names}


def _meaning(archive: Archive, words: str, names: list[SearchField]) -> str:
    """Not in Temporal's own bookkeeping, nor in a field that awaits a rebuild and is refused."""
    repo = archive.repo
    unfilled = {each.name for each in repo.settings.fields if each not in repo.identity.fields}
    left_out = unfilled | LISTED_TYPES.keys()
    return search_box.as_words(words, [each for each in names if each.name not in left_out])


async def _listed(
    archive: Archive, search: Search, cursor: str | None, start: int, limit: int, *, any_state: bool
) -> _Found:
    page = await archive.search(search, limit, cursor, any_state=any_state)
    if not (cursor or page.next_cursor):
        return _Found(len(page.runs), page.runs, notes=page.notes)
    counted = await archive.count(search, any_state=any_state)
    following = page.next_cursor
    # A cursor only says that more may follow, and the count may have changed since the first page.
    if following and start + len(page.runs) >= counted.count:
        rest = await archive.search(search, 1, following, any_state=any_state)
        following = following if rest.runs else None
    return _Found(counted.count, page.runs, following, notes=counted.notes)


async def _find(archive: Archive, form: Form, query: str, cursor: str | None, start: int) -> _Found:
    search = form.search(query)
    others = search._replace(also=all_of(search.also, _NOT_ARCHIVED))
    only_others = UNARCHIVED in form.chips
    if search_box.has_groups(query):
        counted = await archive.count(others if only_others else search, any_state=only_others)
        return _Found(counted.count, counted=counted, notes=counted.notes)
    if not only_others:
        found = await _listed(archive, search, cursor, start, RUNS_PER_PAGE, any_state=False)
        if not query.strip() or re.search(r"ArchivalState|archival\.state", query):
            return found
        if found.total:
            if not cursor:
                beside = await _listed(archive, others, None, 0, _RUNS_BESIDE, any_state=True)
                found.unarchived, found.unarchived_total = beside.runs, beside.total
            return found
    rest = await _listed(archive, others, cursor, start, RUNS_PER_PAGE, any_state=True)
    return rest if only_others else replace(rest, notes=found.notes)


async def _find_text(
    archive: Archive, form: Form, names: list[SearchField], cursor: str | None, start: int
) -> _Found:
    """As a filter if it is one, and else as words."""
    text = form.query.strip()
    try:
        if search_box.is_filter(text) or search_box.is_meant_as_filter(text, names):
            return await _find(archive, form, form.query, cursor, start)
        mistake = None
    except BadInput as error:
        mistake = error
    try:
        meaning = _meaning(archive, text, names)
        found = await _find(archive, form, meaning, cursor, start)
    except BadInput as error:
        raise mistake or error from None
    if mistake and not found.total:
        raise mistake
    if found.total > 1 and not cursor and UNARCHIVED not in form.chips:
        exact = await archive.search(form.search(search_box.as_id(text)), _RUNS_BESIDE)
        found.exact = exact.runs if len(exact.runs) < min(found.total, _RUNS_BESIDE) else []
    unfilled = filter(None, [unfilled_fields(archive.repo)] if archive.repo.settings.fields else [])
    return replace(found, meaning=meaning, notes=[*found.notes, *unfilled])


@router.get("/search")
async def search(
    request: Request,
    archive: Reader,
    form: Asked,
    cursor: str | None = None,
    start: Offset = 0,
    earlier: Annotated[list[str] | None, Query()] = None,
    toggle: str = "",
    add: str = "",
    decode: bool = False,
) -> Response:
    """A chip or a field's name is a button of the form, so that what was typed comes with it."""
    scope = await scope_of(archive, form)
    names = (await archive.names(form.namespaces or None)).described()
    examples, found = _examples(names), _Found()
    if toggle or add in examples:
        form = form.toggled(toggle)
        if add in examples:
            text = form.query.strip()
            is_words = not search_box.is_meant_as_filter(text, names)
            text = _meaning(archive, text, names) if is_words else text
            form = replace(form, query=search_box.narrowed(text, examples[add]))
        return RedirectResponse(link("/search", **form.parameters(decode=decode)), 303)
    try:
        if not scope["error"]:
            found = await _find_text(archive, form, names, cursor, start)
    except (BadInput, CatalogIncomplete) as error:
        scope["error"] = error
    return render(
        request,
        "search.html",
        status_of(scope["error"]) if scope["error"] else 200,
        names=names,
        examples=examples,
        chips=CHIPS,
        found=found,
        start=start,
        **_pager(form, found, cursor, start, earlier or []),
        **scope,
    )


def _pager(
    form: Form, found: _Found, cursor: str | None, start: int, earlier: list[str]
) -> dict[str, Any]:
    """A cursor leads only forward, so the address carries those of the last few pages."""
    size = GROUPS_PER_PAGE if found.counted else RUNS_PER_PAGE
    before, after = (form.parameters(start=max(0, start + by)) for by in (-size, size))
    if found.counted:
        has_next, has_previous = start + size < len(found.counted.groups or ()), start > 0
    else:
        has_next, has_previous = bool(found.next_cursor), bool(earlier or start == size)
        before |= {"cursor": earlier[-1:], "earlier": earlier[:-1]}
        trail = [*earlier, cursor] if cursor else []
        after |= {"cursor": found.next_cursor, "earlier": trail[-_PAGES_BACK:]}
    return {"per_page": size, "previous": has_previous and before, "next": has_next and after}


@router.get("/grep")
async def grep(
    request: Request,
    archive: Reader,
    form: Asked,
    text: str | None = None,
    match_case: Annotated[bool, Query(alias="matchCase")] = False,
    word: bool = False,
    regex: bool = False,
    decode: bool = False,
    cursor: str | None = None,
) -> Response:
    if text is None and not search_box.is_filter(form.query):
        text, form = form.query.strip(), replace(form, query="")
    form = replace(form, chips=[name for name in form.chips if name != UNARCHIVED])
    scope, page = await scope_of(archive, form), None
    try:
        if text and not scope["error"]:
            finding = await archive.grep(
                text,
                form.search(form.query),
                ignore_case=not match_case,
                word=word,
                regex=regex,
                decode=decode,
            )
            page = await finding.page(HITS_PER_PAGE, cursor)
    except (BadInput, CatalogIncomplete, ServiceError) as error:
        scope["error"] = error
    return render(
        request,
        "grep.html",
        status_of(scope["error"]) if scope["error"] else 200,
        text=text or "",
        options={"matchCase": match_case, "word": word, "regex": regex},
        can_decode=bool(archive.repo.settings.codec_endpoint),
        chips=CHIPS,
        page=page,
        is_first=not cursor,
        **scope,
    )
