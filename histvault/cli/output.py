"""Printing for people and for programs."""

import csv
import io
import re
import sys
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: str, *, keep_lines: bool = False) -> str:
    """Users' text must not move the cursor or change the terminal."""

    def escape(found: re.Match[str]) -> str:
        return "\n" if keep_lines and found[0] == "\n" else repr(found[0])[1:-1]

    return text if text.isprintable() else _CONTROL.sub(escape, text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def write(data: bytes) -> None:
    sys.stdout.buffer.write(data)


def out(text: str = "") -> None:
    write(f"{text}\n".encode())


def err(text: str) -> None:
    """For the person, beside the output that a program may be reading."""
    sys.stdout.flush()
    print(printable(text), file=sys.stderr)


def encode_json(value: Any, output: str) -> bytes:
    import msgspec

    encoded = msgspec.json.Encoder(enc_hook=str, decimal_format="number").encode(value)
    return msgspec.json.format(encoded) if output == "json" else encoded


def print_json(value: Any, output: str) -> None:
    write(encode_json(value, output) + b"\n")


class JsonItems:
    """A streamed array for `json`, or lines for `jsonl`. One that fails stays unterminated."""

    def __init__(self, output: str, key: str = "") -> None:
        """With a key, the array is that one field of an object."""
        self._output, self._count = output, 0
        self._opening = f'{{\n  "{key}": ['.encode() if key else b"["
        self._line, self._closing = (b"\n  ", b"]\n}\n") if key else (b"\n", b"]\n")

    def add(self, items: Iterable[Any]) -> None:
        line = self._line + b"  "
        for item in items:
            encoded = encode_json(item, self._output)
            if self._output == "json":
                write(
                    (b"," if self._count else self._opening) + line + encoded.replace(b"\n", line)
                )
            else:
                write(encoded + b"\n")
            self._count += 1

    def end(self) -> None:
        if self._output == "json":
            write((self._line if self._count else self._opening) + self._closing)


def print_items(items: Iterable[Any], output: str) -> None:
    stream = JsonItems(output)
    stream.add(items)
    stream.end()


def print_csv(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    def as_text(value: Any) -> Any:
        if isinstance(value, list | dict):
            value = encode_json(value, "jsonl").decode()
        if not isinstance(value, str):
            return value.isoformat() if isinstance(value, datetime) else value
        # A spreadsheet would run it as a formula.
        is_formula = value.lstrip().startswith(("=", "+", "-", "@"))
        return "'" * is_formula + printable(value, keep_lines=True)

    text = io.StringIO()
    csv.writer(text).writerows([*map(as_text, row)] for row in (columns, *rows))
    write(text.getvalue().encode())


def cell(value: Any) -> str:
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%dT%H:%M:%SZ}"
    return "" if value is None else printable(str(value))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)


class Table:
    """A streamed text table, whose columns are as wide as its first rows need."""

    _WIDEST = 60

    def __init__(self, *headings: str) -> None:
        self._headings = headings
        self._widths: list[int] = []

    def add(self, rows: Iterable[Sequence[Any]]) -> None:
        lines = [[cell(value) for value in row] for row in rows]
        if not self._widths:
            lines[:0] = [list(self._headings)] if any(self._headings) else []
            columns = zip(*lines, strict=True)
            self._widths = [min(self._WIDEST, max(map(_width, column))) for column in columns]
        for line in lines:
            cells = zip(line, self._widths, strict=True)
            out("  ".join(text + " " * (width - _width(text)) for text, width in cells).rstrip())


def clear_progress() -> None:
    """Before a line of output that shares its terminal with the bar, which then redraws itself."""
    if sys.stdout.isatty() and sys.stderr.isatty():
        write(b"\r\x1b[2K")


@contextmanager
def progress(unit: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each step. Shows a bar at a terminal, else a line at times."""
    if sys.stderr.isatty():
        from rich import progress as bars
        from rich.console import Console

        columns = (bars.BarColumn(), bars.TextColumn(f"{{task.completed:,}} {unit}"))
        console = Console(stderr=True)
        with bars.Progress(
            *columns,
            bars.TimeElapsedColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
        ) as bar:
            task = bar.add_task("", total=total)
            yield lambda steps: bar.advance(task, steps)
        return
    done, shown_at = 0, time.monotonic()

    def advance(steps: int) -> None:
        nonlocal done, shown_at
        done += steps
        if time.monotonic() - shown_at >= 10:
            shown_at = time.monotonic()
            err(f"{done:,} {unit} so far")

    yield advance
