"""histvault's commands as child processes, for tests, the soak and the benchmarks."""

import asyncio
import inspect
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

from dev.stack.server import HOST, answers, free_port
from histvault.settings import Settings, load_settings

HISTVAULT = [sys.executable, "-m", "histvault"]
_NO_CONFIG = tempfile.TemporaryDirectory(prefix="histvault-")


def clean_env(settings: Mapping[str, str]) -> dict[str, str]:
    """Nothing of the caller's own clusters, buckets or settings files may leak in."""
    foreign = ("HISTVAULT_", "TEMPORAL_", "AWS_", "AZURE_", "GOOGLE_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    files = ("HISTVAULT_CONFIG", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE")
    nowhere = {"XDG_CONFIG_HOME": _NO_CONFIG.name, **dict.fromkeys(files, os.devnull)}
    return inherited | nowhere | {"AWS_EC2_METADATA_DISABLED": "true"} | dict(settings)


@contextmanager
def settings_in_this_process(env: Mapping[str, str], **flags: Any) -> Iterator[Settings]:
    with mock.patch.dict(os.environ, clean_env(env), clear=True):
        yield load_settings(**flags)


async def eventually(condition: Callable[[], Any], seconds: float = 60, pause: float = 0.1) -> Any:
    """Waits until the condition, which may be async, gives something true."""
    deadline = time.monotonic() + seconds
    while True:
        result = condition()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        if time.monotonic() > deadline:
            raise TimeoutError(f"not so after {seconds} s: {inspect.getsource(condition).strip()}")
        await asyncio.sleep(pause)


class Service:
    """A long-running command, killed at the end of its `with` block if it is still there."""

    def __init__(self, arguments: list[str], settings: Mapping[str, str], log: Path) -> None:
        self.url, self.log = f"http://{HOST}:{free_port()}", log
        env = clean_env({"HISTVAULT_METRICS_ADDRESS": self.url.removeprefix("http://"), **settings})
        with log.open("ab") as file:
            self.process = subprocess.Popen(
                [*HISTVAULT, *arguments],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    async def ready(self) -> Self:
        async def is_ready() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError(f"it ended: {self.log.read_text()[-2000:]}")
            return await self.health("/readyz")

        await eventually(is_ready)
        return self

    async def listening(self) -> Self:
        """For `serve`, which tells its addresses in its log."""

        def has_said() -> list[dict[str, Any]]:
            if self.process.poll() is not None:
                raise RuntimeError(f"it ended: {self.log.read_text()[-2000:]}")
            return self.logged("serving")

        (said,) = await eventually(has_said)
        self.http, self.grpc = str(said["http"]), str(said["grpc"])
        return self

    async def health(self, path: str) -> bool:
        return await asyncio.to_thread(answers, self.url + path)

    async def ended(self, seconds: float | None = 60) -> int:
        return await asyncio.to_thread(self.process.wait, seconds)

    async def stop(self) -> int:
        self.process.send_signal(signal.SIGTERM)
        return await self.ended()

    def metrics(self) -> dict[str, float]:
        """Each sample's name, with its value summed over all labels."""
        with urllib.request.urlopen(f"{self.url}/metrics", timeout=10) as reply:
            text = reply.read().decode()
        totals: dict[str, float] = {}
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                totals[sample.name] = totals.get(sample.name, 0) + sample.value
        return totals

    def logged(self, event: str) -> list[dict[str, Any]]:
        lines = map(json.loads, self.log.read_text().splitlines())
        return [line for line in lines if event in line["event"]]


def peak_memory_mb(pid: int) -> float:
    """Linux only. Zero once the process has ended."""
    kibibytes = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split() or ["0"]
    return int(kibibytes[0]) * 1024 / 1e6
