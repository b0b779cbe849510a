"""A service's /healthz, /readyz and /metrics."""

import errno
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server
from wsgiref.types import StartResponse, WSGIEnvironment

import msgspec
from prometheus_client import make_wsgi_app

from histvault.errors import BadInput
from histvault.runtime import retries
from histvault.runtime.logs import log

_USUAL_PORTS = range(9464, 9564)
_STALLED_AFTER_SECONDS = 300


class Health:
    """A service's liveness and readiness."""

    def __init__(self) -> None:
        self.started = False
        self.progressed()

    def progressed(self) -> None:
        """Call it when work got done, or there was none to do."""
        self._progressed_at = time.monotonic()

    def paused(self, _cause: object) -> None:
        self.started = False

    def report(self, path: str) -> tuple[bool, dict[str, Any]]:
        failing = {name for name, calls in list(retries.waiting_for.items()) if calls}
        waiting_for = sorted(failing | retries.silent_services())
        stalled = time.monotonic() - self._progressed_at > _STALLED_AFTER_SECONDS
        # A restart does not end an outage, so a process that waits for one is alive.
        alive = not stalled or bool(failing) or not self.started
        denials = list(retries.denied.items())
        denied = sorted(what for what, until in denials if until > time.monotonic())
        ready = self.started and not (stalled or waiting_for or denied)
        good = alive if path == "/healthz" else ready
        return good, {"ok": good, "stalled": stalled, "waitingFor": waiting_for, "denied": denied}


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, *_: Any) -> None:
        pass


@contextmanager
def serve_health(address: str) -> Iterator[Health]:
    """With no address it takes the first free port from 9464, so consumers can share a machine."""
    health, metrics_app = Health(), make_wsgi_app()

    def app(environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        path = environ["PATH_INFO"]
        if path == "/metrics":
            return list(metrics_app(environ, respond))
        if path not in ("/healthz", "/readyz"):
            respond("404 Not Found", [("Content-Type", "text/plain")])
            return [b"Try /metrics, /healthz or /readyz.\n"]
        good, report = health.report(path)
        respond("200 OK" if good else "503 Unavailable", [("Content-Type", "application/json")])
        return [msgspec.json.encode(report)]

    server = _listen(address, app)
    threading.Thread(target=server.serve_forever, args=(0.5,), daemon=True).start()
    log.info("serving health and metrics", address="{}:{}".format(*server.server_address))
    try:
        yield health
    finally:
        server.shutdown()
        server.server_close()


def _listen(address: str, app: Any) -> WSGIServer:
    host, _, port = address.rpartition(":")
    if address and not (port.isdecimal() and int(port) < 65536):
        raise BadInput(f"metrics_address is host:port, not {address!r}.")
    for candidate in [int(port)] if address else _USUAL_PORTS:
        try:
            return make_server(host or "127.0.0.1", candidate, app, _Server, _QuietHandler)
        except OSError as error:
            if address or error.errno != errno.EADDRINUSE:
                raise BadInput(f"Cannot serve metrics at {address}: {error}") from None
    raise BadInput("No port is free for metrics. Set metrics_address.")
