"""The templates, which escape everything, and how they show values."""

from datetime import datetime, timedelta
from typing import Any
from urllib.parse import urlencode

import jinja2
import msgspec
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from histvault.enrich.spans import kind_in_words
from histvault.errors import HistvaultError
from histvault.model.times import show_duration
from histvault.serving.middleware import error_as_json, interface_of, status_of


def link(path: str, **parameters: Any) -> str:
    given = {name: value for name, value in parameters.items() if value}
    return f"{path}?{urlencode(given, doseq=True)}" if given else path


def _run_link(
    namespace: str, workflow_id: str, run_id: str, path: str = "/run", **more: Any
) -> str:
    return link(path, namespace=namespace, workflowId=workflow_id, runId=run_id, **more)


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def _show(value: Any, unit: str = "") -> str:
    if value is None:
        return ""
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    if isinstance(value, timedelta):
        return show_duration(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if unit in ("ms", "s"):
        return show_duration(timedelta(seconds=value / 1000 if unit == "ms" else value))
    return _size(value) if unit == "bytes" else f"{round(value, 4):,}".removesuffix(".0")


def _quoted(text: object) -> str:
    return "'{}'".format(str(text).replace("\\", "\\\\").replace("'", "\\'"))


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals |= {"link": link, "run_link": _run_link, "in_words": kind_in_words}
_templates.filters |= {
    "show": _show,
    "quoted": _quoted,
    "json": lambda value: msgspec.json.format(msgspec.json.encode(value)).decode(),
}


def render(request: Request, template: str, status: int = 200, **values: Any) -> Response:
    caller = getattr(request.state, "caller", None)
    signed_in = (
        caller.name if caller and not request.app.state.context.authenticator.is_open else None
    )
    page = _templates.get_template(template).render(
        path=request.url.path, signed_in=signed_in, **values
    )
    return HTMLResponse(page, status)


def stylesheet() -> str:
    return _templates.get_template("style.css").render()


def render_error(request: Request, error: HistvaultError) -> Response:
    if interface_of(request.url.path) != "web":
        return error_as_json(request, error)
    if (status := status_of(error)) == 401:
        has_tried = request.method == "POST"
        back = f"{request.url.path}?{request.url.query}" if request.method == "GET" else "/"
        return render(request, "login.html", status, error=error if has_tried else None, back=back)
    return render(request, "error.html", status, error=error)
