"""What the pages are given of an event. Without a token, anything that could quote its payload stops here.

That is the payload, the headers, error and progress messages, and all of a traceback but its frames.
"""

import codecs
import re
from dataclasses import dataclass, fields, replace
from types import SimpleNamespace

import msgspec

from outbox.consumers.dead_letters.letters import Cause, DeadLetter
from outbox.consumers.dead_letters.search import stored_id
from outbox.monitoring.trace import FailedAttempt, Trace

LONGEST_PAYLOAD = 64_000

_START = "Traceback (most recent call last):\n"
_FRAME = re.compile(r'^  File "(.+)", line (\d+), in (\S+)$', re.MULTILINE)
_GROUP_MARGIN = re.compile(r"^  (?:\| |\+ Exception Group )", re.MULTILINE)


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str

    @property
    def is_library(self) -> bool:
        return bool(re.search(r"[/\\](site-packages|dist-packages|lib[/\\]python3[.\d]*)[/\\]", self.file))


@dataclass(frozen=True)
class Content:
    headers: dict[str, str]
    text: str | None  # None for a tombstone
    size: int
    is_binary: bool
    is_cut: bool


def letter(it: DeadLetter, *, reveal: bool, whole: bool = False) -> SimpleNamespace:
    """Its public fields. Only a `whole` one has the traceback and the content, which are too large for a list."""
    shown = {field.name: getattr(it, field.name) for field in fields(it) if field.repr}
    found = frames(it.traceback or "", it.error_class or "", it.error or "")
    return SimpleNamespace(
        **shown | {"error": it.error if reveal else None, "key": it.key_bytes},
        is_erased=(it.state, it.error_class) == ("discarded", "Erased"),
        stored_id=stored_id(it),
        frames=found if whole else [],
        place=next((frame for frame in reversed(found) if not frame.is_library), found[-1] if found else None),
        traceback=it.traceback if reveal and whole else None,
        content=content(it.headers, it.payload, len(it.payload or b"")) if reveal and whole else None,
    )


def cause(it: Cause, *, reveal: bool) -> SimpleNamespace:
    hidden = {} if reveal else {"messages": ()}
    return SimpleNamespace(**vars(it) | hidden | {"example": letter(it.example, reveal=reveal)})


def attempts(found: list[FailedAttempt], *, reveal: bool) -> list[FailedAttempt]:
    return found if reveal else [replace(it, error=None) for it in found]


def trace(it: Trace, *, reveal: bool) -> Trace:
    if reveal:
        return it
    consumers = {
        name: replace(
            each,
            last_error=each.last_error and each.last_error.partition(":")[0],
            progress=each.progress and replace(each.progress, message=None),
        )
        for name, each in it.status.consumers.items()
    }
    status = replace(it.status, error=None, consumers=consumers)
    return replace(it, status=status, failed_attempts=attempts(it.failed_attempts, reveal=False))


def frames(traceback: str, error_class: str, error: str) -> list[Frame]:
    """Those that lead up to the error's own line, or else those that the traceback begins with.

    A message can quote text that looks like a frame, so a search of the whole traceback would not do.
    """
    text = _GROUP_MARGIN.sub("", traceback)
    opening = re.escape(error.partition("\n")[0][:200])
    own_line = rf"^(?:\S+\.)?{re.escape(error_class)}" + (f": {opening}" if error else "$")
    if end := re.search(own_line, text, re.MULTILINE):
        _, started, block = text[: end.start()].rpartition(_START)
    else:
        started, block = _START * text.startswith(_START), text.removeprefix(_START)
    indented = re.split(r"^(?! )", block, maxsplit=1, flags=re.MULTILINE)[0] if started else ""
    return [Frame(file, int(line[:9]), function) for file, line, function in _FRAME.findall(indented)]


def content(headers: dict[str, str], payload: bytes | None, size: int) -> Content:
    """`payload` may be only the beginning of its `size` bytes."""
    if payload is None:
        return Content(headers, None, 0, False, False)
    head, is_cut = payload[:LONGEST_PAYLOAD], size > LONGEST_PAYLOAD
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(head, final=not is_cut)  # a cut may split a character
    except UnicodeDecodeError:
        return Content(headers, head.hex(" "), size, True, is_cut)
    return Content(headers, _indented(text), size, False, is_cut)


def _indented(text: str) -> str:
    """msgspec changes only the spacing. Parsing and writing again would rewrite numbers and drop repeated names."""
    try:
        spaced = msgspec.json.format(text, indent=2)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return text
    return spaced if len(spaced) < 4 * LONGEST_PAYLOAD else text
