"""How the templates write keys, users' text and times."""

from datetime import UTC, datetime, timedelta
from hashlib import sha256

from outbox.console import terminal
from outbox.consumers.messages.envelope import text
from outbox.timing import duration

LONGEST_KEY = 200  # bytes, that go into an address as text


def key_query(key: bytes) -> dict[str, str]:
    """How an address names the key: as text if that would survive a search box, and otherwise by its digest."""
    shown = text(key[:LONGEST_KEY])
    is_typable = key and shown.encode() == key and shown == shown.strip() == terminal.plain(shown)
    return {"key": shown} if is_typable else {"key_sha256": sha256(key).hexdigest()}


def key_label(key: bytes, longest: int) -> str:
    shown = text(key)
    return f"{plain(shown[:longest])}… ({len(key):,} bytes)" if len(shown) > longest else plain(shown) or "(empty)"


def plain(value: object) -> str:
    """Control characters are spelt out, and so are those that would reverse the text after them."""
    return "\u2013" if value is None else terminal.plain(value)


def lines(value: str) -> str:
    """Like `plain`, for text of many lines. It uses JSON's escapes, so a payload that is copied has the same value."""
    kept = value.replace("\r\n", "\n").rstrip("\n")
    return terminal.UNSAFE.sub(lambda found: found[0] if found[0] in "\n\t" else f"\\u{ord(found[0]):04x}", kept)


def utc(at: datetime, precision: str = "seconds") -> str:
    return at.astimezone(UTC).replace(tzinfo=None).isoformat(" ", precision)


def relative(at: datetime) -> str:
    seconds = (datetime.now(UTC) - at).total_seconds()
    if abs(seconds) < 1:
        return "now"
    return f"{duration(round(seconds))} ago" if seconds > 0 else f"in {duration(round(-seconds))}"


def exact(at: datetime) -> str:
    """What stands in for `relative` once a page is no longer updated. Today's date is left out."""
    return f"{utc(at).removeprefix(f'{datetime.now(UTC).date()} ')} UTC"


def length(span: float | timedelta) -> str:
    return duration(max(0, span.total_seconds() if isinstance(span, timedelta) else span))
