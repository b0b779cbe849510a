"""Commands in processes of their own, forked from one that has imported the libraries already.

Importing takes most of a command's time. Nothing of histvault itself is loaded beforehand.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

_LIBRARIES = """
    aiohttp aiokafka click duckdb grpc lark minio msgspec opensearchpy prometheus_client
    pyarrow.parquet structlog temporalio.client temporalio.envconfig zstandard
"""
_STREAMS = ("stdin", "stdout", "stderr")
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["tests.forking", *_LIBRARIES.split()])


def _main(arguments, env, folder, clock):
    os.environ.clear()
    os.environ.update(env)
    for number, name in enumerate(_STREAMS):
        os.dup2(os.open(folder / name, os.O_RDWR | os.O_CREAT), number)
    sys.stdin, sys.argv = open(0), ["histvault", *arguments]  # noqa: SIM115
    if clock:
        from histvault.model import times

        times.now = lambda: datetime.now(UTC) + clock
    if first := env.get("RUN_FIRST"):
        runpy.run_path(first)
    runpy.run_module("histvault", run_name="__main__")


def run_command(arguments, env, stdin, clock):
    """`clock` is how far the command's clock is ahead. RUN_FIRST in `env` names a Python file."""
    with tempfile.TemporaryDirectory() as name:
        ((folder := Path(name)) / "stdin").write_bytes(stdin)
        process = _forks.Process(target=_main, args=(arguments, env, folder, clock))
        process.start()
        process.join()
        written = [(folder / name).read_bytes() for name in _STREAMS[1:]]
    return subprocess.CompletedProcess(arguments, process.exitcode, *written)
