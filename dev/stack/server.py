"""One background server, known by its process id so that a later command can stop it."""

import json
import os
import random
import socket
import subprocess
import time
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import psutil

HOST = "127.0.0.1"
_PORT_RANGE = 11_000, 32_000
# After a kill, OpenSearch replays its whole log, which takes minutes on a busy machine.
_START_TIMEOUT_SECONDS = 600
_MAX_RESERVATIONS = 100
_reservations: list[socket.socket] = []


class StackError(Exception):
    pass


@dataclass
class Launch:
    command: list[str | Path]
    env: dict[str, str] = field(default_factory=dict)
    user: str | None = None


def free_port(preferred: int = 0) -> int:
    """It stays free until a server has started on it.

    It is below the range from which the system gives out ports, and the UDP port of the same number
    is held for a while, which keeps other callers off it, in other processes too.
    """
    port = preferred
    while True:
        port = port or random.randrange(*_PORT_RANGE)
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, port))
            reservation.bind((HOST, port))
            _reservations.append(reservation)
            if len(_reservations) > _MAX_RESERVATIONS:
                _reservations.pop(0).close()
            return port
        reservation.close()
        port = 0


def answers(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(url, timeout=5).close()
    except OSError:
        return False
    return True


class Server(ABC):
    name: ClassVar[str]
    usual_ports: ClassVar[dict[str, int]]

    def __init__(self, root: Path, *, use_usual_ports: bool = False) -> None:
        self.folder = root.resolve() / self.name
        self.log = self.folder / "server.log"
        self._pid_file = self.folder / "pid"
        self._use_usual_ports = use_usual_ports
        # Laid over the usual configuration, in the server's own terms.
        self.settings: dict[str, Any] = {}

    @abstractmethod
    def prepare(self) -> Launch:
        """Install and configure the server, and say how to run it."""

    @abstractmethod
    def is_ready(self) -> bool: ...

    @cached_property
    def ports(self) -> dict[str, int]:
        """Chosen once, so that a restarted server comes back at the same address."""
        saved = self.folder / "ports.json"
        if not saved.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            chosen = {
                role: free_port(port if self._use_usual_ports else 0)
                for role, port in self.usual_ports.items()
            }
            saved.write_text(json.dumps(chosen))
        return dict(json.loads(saved.read_text()))

    @property
    def address(self) -> str:
        return f"{HOST}:{self.ports['main']}"

    @property
    def url(self) -> str:
        return f"http://{self.address}"

    @property
    def process(self) -> psutil.Process | None:
        with suppress(FileNotFoundError, psutil.NoSuchProcess):
            pid, started = json.loads(self._pid_file.read_text())
            process = psutil.Process(pid)
            # The start time tells our server from a stranger that got its id later.
            if abs(process.create_time() - started) < 2 and process.status() != "zombie":
                return process
        return None

    def start(self) -> None:
        if self.process:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        launch = self.prepare()
        with self.log.open("ab") as log:
            self._child = subprocess.Popen(
                launch.command,
                env=os.environ | launch.env,
                user=launch.user,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        started = psutil.Process(self._child.pid).create_time()
        self._pid_file.write_text(json.dumps([self._child.pid, started]))

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while self.process and time.monotonic() < deadline:
            if self.is_ready():
                return
            time.sleep(0.2)
        tail = self.log.read_text(errors="replace")[-3000:]
        raise StackError(f"{self.name} did not start. The end of {self.log}:\n{tail}")

    @contextmanager
    def running(self, *, grace_seconds: float = 0) -> Iterator[Self]:
        try:
            self.start()
            self.wait_until_ready()
            yield self
        finally:
            self.stop(grace_seconds=grace_seconds)

    def stop(self, *, grace_seconds: float = 20) -> None:
        """End the server; with no grace, as a crash would."""
        if process := self.process:
            if grace_seconds:
                process.terminate()
            if psutil.wait_procs([process], grace_seconds)[1]:
                process.kill()
                psutil.wait_procs([process], 10)
        self._pid_file.unlink(missing_ok=True)
