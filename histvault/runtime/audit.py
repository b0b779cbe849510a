"""The audit log: who read or erased what, and who was refused. It never holds payloads."""

import getpass
import os
import sys
from pathlib import Path
from typing import Any

import msgspec

from histvault.errors import Outage
from histvault.model.times import now
from histvault.settings import Settings

_MAX_TEXT_CHARACTERS = 4000


def local_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid {os.getuid()}"


class AuditLog:
    """The file of JSON lines that says who did what."""

    def __init__(self, settings: Settings) -> None:
        """Raises now if the log cannot be written, since nothing may happen unrecorded."""
        self._path = settings.audit_file or str(settings.data_path / "audit.jsonl")
        if self._path != "-":
            self._append(b"")

    def record(self, who: str, via: str, action: str, outcome: str, **what: Any) -> None:
        facts = {
            k: v[:_MAX_TEXT_CHARACTERS] if isinstance(v, str) else v for k, v in what.items() if v
        }
        entry = {"time": now(), "who": who, "via": via, "action": action, "outcome": outcome}
        if self._path == "-":
            line = msgspec.json.encode({"event": "audit", **entry, **facts})
            print(line.decode(), file=sys.stderr, flush=True)
        else:
            self._append(msgspec.json.encode(entry | facts) + b"\n")

    def record_command(self, action: str, **what: Any) -> None:
        """What the user of this machine has done on the command line."""
        self.record(local_user(), "cli", action, "allowed", **what)

    def _append(self, line: bytes) -> None:
        # Opened each time, so that the file can be rotated.
        try:
            if not line:
                Path(self._path).parent.mkdir(0o700, parents=True, exist_ok=True)
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            with open(descriptor, "wb") as file:  # noqa: PTH123
                file.write(line)
        except OSError as error:
            raise Outage(f"The audit log {self._path}", error) from None
