"""The results of the doctor's checks, and the frame in which each runs."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Literal

import msgspec

from histvault.errors import HistvaultError, NamespaceError, Outage, Refusal
from histvault.model.times import now

_SECONDS = 45
# A scan's checkpoint stays a minute behind the clock, to allow for late rows and for this.
MAX_SKEW_SECONDS = 20


class Check(msgspec.Struct):
    """One thing that was looked at. A note is worth knowing, and does not stop the role."""

    subject: str
    name: str
    result: Literal["ok", "note", "unchecked", "problem"] = "ok"
    detail: str = ""
    remedy: str = ""

    def fail(self, detail: str, remedy: str) -> None:
        self.result, self.detail, self.remedy = "problem", detail, remedy

    def note(self, detail: str, remedy: str = "") -> None:
        self.result, self.detail, self.remedy = "note", detail, remedy

    def skip(self, detail: str, remedy: str = "") -> None:
        self.result, self.detail, self.remedy = "unchecked", detail, remedy

    def compare_clock(self, theirs: datetime) -> None:
        ahead = (now() - theirs).total_seconds()
        self.detail = f"This machine's is within {MAX_SKEW_SECONDS} s of the server's."
        if abs(ahead) > MAX_SKEW_SECONDS:
            side = "ahead of" if ahead > 0 else "behind"
            detail = f"This machine's is {abs(ahead):,.0f} s {side} the server's."
            self.fail(detail, "Synchronise both with NTP.")


class Checks:
    """All checks so far. Each is handed to `show` as it ends."""

    def __init__(self, show: Callable[[Check], None]) -> None:
        self.done: list[Check] = []
        self._show = show

    def has_failed(self, subject: str | None = None) -> bool:
        return any(
            each.result == "problem" and subject in (None, each.subject) for each in self.done
        )

    @asynccontextmanager
    async def of(
        self, subject: str, name: str, allow: str = "", *, quiet: bool = False
    ) -> AsyncIterator[Check]:
        """An error within is its problem. `allow` mends a denial; `quiet` leaves out an ok."""
        check = Check(subject, name)
        try:
            async with asyncio.timeout(_SECONDS):
                yield check
        except TimeoutError:
            check.fail(f"There was no answer in {_SECONDS} s.", "Check its address and its load.")
        except Outage as error:
            check.fail(
                str(error), "" if "Check" in str(error) else "Check its address, and that it is up."
            )
        except NamespaceError as error:
            is_denial = "PERMISSION_DENIED" in str(error)
            check.fail(str(error), allow if is_denial else "Check its name, and the address.")
        except HistvaultError as error:
            check.fail(str(error), allow if isinstance(error, Refusal) else "")
        if not (quiet and check.result == "ok"):
            self.done.append(check)
            self._show(check)
