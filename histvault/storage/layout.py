"""The names of the objects in a store."""

import hashlib
import re
import secrets
import time
from datetime import date
from typing import NamedTuple
from urllib.parse import quote, unquote

MARKER = "histvault.json"
PACKS = "namespace="
LEDGER = "ledger/"
TOMBSTONES = "tombstones/"
HOLDS = "holds/"
QUARANTINE = "damaged/"
PACK_SUFFIX = ".pb.zst"
PARTIAL_SUFFIX = ".partial"
_MAX_ESCAPED_LENGTH = 120
_PACK_NAME = re.compile(r"namespace=[^/]+/year=(\d{4})/month=(\d\d)/day=(\d\d)/[^/.][^/]*")
_TABLE_FOLDER = re.compile(r"namespace=[^/]+/day=\d{4}-\d\d-\d\d")


class Day(NamedTuple):
    """One namespace's close day in UTC, whose runs share their packs."""

    namespace: str
    date: date

    @property
    def prefix(self) -> str:
        return f"{self.month_prefix}day={self.date.day:02}/"

    @property
    def month_prefix(self) -> str:
        day = self.date
        return f"{namespace_prefix(self.namespace)}year={day.year:04}/month={day.month:02}/"

    @property
    def table_folder(self) -> str:
        """Within each exported table."""
        return table_folder_of(self.prefix)


def namespace_prefix(namespace: str) -> str:
    escaped = quote(namespace, safe="")
    if len(escaped) > _MAX_ESCAPED_LENGTH:
        # File names have a limit. The envelope holds the whole name.
        digest = hashlib.sha256(namespace.encode()).hexdigest()[:32]
        escaped = f"{re.sub('%.?$', '', escaped[:80])}~{digest}"
    return f"{PACKS}{escaped}/"


def unique_id() -> str:
    return f"{time.time_ns() // 1000:014x}-{secrets.token_hex(8)}"


def new_pack_name(day: Day) -> str:
    return f"{day.prefix}{unique_id()}{PACK_SUFFIX}"


def hold_name(sha256: str) -> str:
    return f"{HOLDS}{sha256}.json"


def entry_name(number: int) -> str:
    return f"{LEDGER}{number:012}.json.zst"


def entry_number(name: str) -> int | None:
    """None for an object that is no entry of the ledger."""
    found = re.fullmatch(rf"{LEDGER}(\d{{12}})\.json\.zst", name)
    return int(found[1]) if found else None


def namespace_prefix_of(name: str) -> str:
    return f"{name.partition('/')[0]}/"


def namespace_of(name: str) -> str:
    """Of a pack. A very long name comes out cut short."""
    return unquote(name.partition("/")[0].removeprefix(PACKS))


def is_pack(name: str) -> bool:
    return name.endswith(PACK_SUFFIX) and _PACK_NAME.fullmatch(name) is not None


def day_prefix_of(name: str) -> str:
    return name[: name.rfind("/") + 1]


def table_folder_of(pack: str) -> str:
    return f"{pack.partition('/')[0]}/day={date_of(pack).isoformat()}"


def is_table_folder(folder: str) -> bool:
    return _TABLE_FOLDER.fullmatch(folder) is not None


def date_of_table_folder(folder: str) -> date:
    return date.fromisoformat(folder.rpartition("=")[2])


def date_of(name: str) -> date:
    return date(*map(int, re.findall(r"/(?:year|month|day)=(\d+)", name)))
