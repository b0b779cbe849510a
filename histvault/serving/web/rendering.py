"""The templates, which escape everything, and how they show values."""

from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from histvault.enrich.spans import kind_in_words
from histvault.errors import HistvaultError
from histvault.model.times import show_duration
from histvault.serving.middleware import error_as_json, interface_of, status_of
from histvault.serving.web.search_box import quoted


def link(path: str, **parameters: Any) -> str:
    given = {name: value for name, value in parameters.items() if value}
    return f"{path}?{urlencode(given, doseq=True)}" if given else path


def run_link(namespace: str, workflow_id: str, run_id: str, path: str = "/run", **more: Any) -> str:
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
    if isinstance(value, list):
        return ", ".join(map(_show, value))
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    if isinstance(value, timedelta):
        return show_duration(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if isinstance(value, int) and not unit:
        return f"{value:,}"
    if unit in ("ms", "s"):
        return show_duration(timedelta(seconds=value / 1000 if unit == "ms" else value))
    return _size(value) if unit == "bytes" else f"{value:,.6f}".rstrip("0").removesuffix(".")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _keeping_decoding(make: Callable[..., str]) -> Callable[..., str]:
    """Whoever has asked to decode stays with that from link to link."""

    @jinja2.pass_context
    def make_link(context: Mapping[str, Any], *arguments: Any, **parameters: Any) -> str:
        return make(*arguments, **{"decode": context["decode"], **parameters})

    return make_link


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals |= {
    "link": _keeping_decoding(link),
    "run_link": _keeping_decoding(run_link),
    "in_words": kind_in_words,
}
_templates.filters |= {
    "show": _show,
    "quoted": quoted,
    "counted": _counted,
}


def render(request: Request, template: str, status: int = 200, **values: Any) -> Response:
    caller = getattr(request.state, "caller", None)
    signed_in = (
        caller.name if caller and not request.app.state.context.authenticator.is_open else None
    )
    page = _templates.get_template(template).render(
        path=request.url.path,
        signed_in=signed_in,
        decode=request.query_params.get("decode", "").lower() in ("true", "1", "on", "yes"),
        **values,
    )
    return HTMLResponse(page, status)


def stylesheet() -> str:
    return _templates.get_template("style.css").render()


def render_error(request: Request, error: HistvaultError) -> Response:
    if interface_of(request.url.path) != "web":
        return error_as_json(request, error)
    if (status := status_of(error)) == 401:
        back = f"{request.url.path}?{request.url.query}" if request.method == "GET" else "/"
        return render(request, "login.html", status, error=None, back=back)
    return render(request, "error.html", status, error=error)
