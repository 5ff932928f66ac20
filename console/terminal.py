"""Print text that came from events. It never reaches the terminal as markup or as control characters."""

import json
import re
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta

# Control characters, line separators, halves of surrogate pairs, and the characters that set the direction of all the
# text after them. Joiners, direction marks and unusual spaces are not here: emoji and many scripts need them.
UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(value: object) -> str:
    """One line."""
    if isinstance(value, datetime):
        return moment(value, "seconds")
    return UNSAFE.sub(lambda found: ascii(found[0])[1:-1], "-" if value is None else str(value))


def moment(instant: datetime, precision: str) -> str:
    with suppress(OverflowError, ValueError):  # the local time of the last instants has no year
        instant = instant.astimezone()
    return instant.isoformat(" ", precision)


def clear() -> None:
    """Start a new screen, or only a new paragraph if the output is not a terminal."""
    print("\x1b[H\x1b[2J" if sys.stdout.isatty() else "\n", end="")


def print_table(heads: Sequence[str], rows: Iterable[Sequence[object]], *, widest: int = 60) -> None:
    """The first column is never shortened, because it is there to be copied."""
    lines = [heads, *([plain(row[0]), *(_shortened(plain(cell), widest) for cell in row[1:])] for row in rows)]
    widths = [min(widest, max(map(_width, column))) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True)).rstrip())


def print_fields(fields: Mapping[str, object]) -> None:
    width = max(map(len, fields)) + 2
    for name, value in fields.items():
        lines = value.rstrip("\n").split("\n") if isinstance(value, str) else [value]
        print(name.ljust(width) + ("\n" + " " * width).join(map(plain, lines)))


def print_json(item: object) -> None:
    print(json.dumps(item, default=_jsonable))


def print_json_array(items: Iterable[object]) -> None:
    """An item to a line, as they come."""
    separator = "["
    for item in items:
        sys.stdout.write(f"{separator}\n{json.dumps(item, default=_jsonable)}")
        separator = ","
    print("[]" if separator == "[" else "\n]")


def _jsonable(value: object) -> object:
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.isoformat() if isinstance(value, datetime) else str(value)


def _width(text: str) -> int:
    """The columns that a terminal gives it."""
    shown = (each for each in text if unicodedata.category(each) not in ("Mn", "Me", "Cf"))
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in shown)


def _shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."
