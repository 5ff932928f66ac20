"""An event as the caller gives it, and its checked form as a row of the events table."""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import datetime, timedelta
from hashlib import sha256
from typing import NamedTuple
from uuid import UUID

import msgspec
from msgspec import UNSET, UnsetType
from uuid_utils.compat import uuid7

from outbox import payload, timing, wire
from outbox.errors import InvalidEventError, UnknownEventError
from outbox.settings import Settings

Key = str | int | UUID | bytes
Headers = Mapping[str, str | bytes]

TOPIC_RULE = "A topic name is 1 to 249 ASCII letters, digits, '.', '_' or '-', other than '.' and '..'."
_TOPIC = re.compile(r"(?!\.\.?\Z)[A-Za-z0-9._-]{1,249}")


@dataclass(slots=True)
class Message:
    """One event for `record_many`. The fields are the arguments of `record`."""

    topic: str
    data: object
    _: KW_ONLY
    key: Key | UnsetType = UNSET
    type: str | None = None
    headers: Headers | None = None
    delay: timedelta | None = None
    at: datetime | None = None
    deadline: timedelta | datetime | None = None
    dedup_key: Key | None = None


class EventRow(NamedTuple):
    id: str  # 32 hexadecimal digits: PostgreSQL reads them as a UUID, and they are quicker to make than str(UUID)
    topic: str
    key: bytes | None
    type: str
    source: str
    content_type: str | None
    headers: str | None
    payload: bytes | None
    # Each time is an instant (_at), or seconds for the database to add to its own clock (_in), or neither.
    due_at: datetime | None
    due_in: float | None
    deadline_at: datetime | None
    deadline_in: float | None
    dedup_digest: bytes | None


def is_topic(name: object) -> bool:
    return isinstance(name, str) and _TOPIC.fullmatch(name) is not None


def prepare(message: Message, settings: Settings, trace: Mapping[str, str] | None = None) -> tuple[UUID, EventRow, int]:
    """Check a message and give it its id. Returns the id, the row and the size on the wire.

    The `trace` headers are added unless the caller has set one of them, or they do not fit.
    """
    if not isinstance(message, Message):
        raise InvalidEventError(f"Expected outbox.Message(topic, data, ...), not {type(message).__name__}.")
    if not is_topic(message.topic):
        raise InvalidEventError(f"{message.topic!r:.80} is not a legal topic. {TOPIC_RULE}")
    topic = str.__str__(message.topic)  # str() would give a str enum's name, not its value
    kind = topic if message.type is None else _name(message.type, "The type")
    key = _key(message.key)
    headers = _headers(message.headers)
    body, content_type = payload.encode(message.data)

    source, limit = settings.source, settings.max_event_bytes
    size = wire.FRAMING + len(source) + len(kind.encode()) + len(key or b"") + len(body or b"")
    size += _size_of(headers) if headers else 0
    if trace and trace.keys().isdisjoint(headers) and size + _size_of(trace) <= limit:
        headers |= trace
    if size > limit:
        raise InvalidEventError(
            f"The event is {size:,} bytes with its key and headers, over the size limit of "
            f"{limit:,}. Store the content elsewhere and send a reference, "
            "or raise max_event_bytes together with the topic's max.message.bytes."
        )
    event_id = uuid7()
    stored_headers = msgspec.json.encode(headers).decode() if headers else None
    times = timing.times(message.delay, message.at, message.deadline)
    digest = None if message.dedup_key is None else _digest(topic, message.dedup_key)
    hex_id = event_id.int.to_bytes(16).hex()
    row = EventRow(hex_id, topic, key, kind, source, content_type, stored_headers, body, *times, digest)
    return event_id, row, size


def event_id_of(given: object) -> str:
    """Check an id here, because a malformed one would abort the caller's transaction in the database."""
    try:
        return str(UUID(str(given)))
    except ValueError:
        raise UnknownEventError(f"{given!r:.80} is not an event's id. Pass the UUID that record() returned.") from None


def _size_of(headers: Mapping[str, str]) -> int:
    return sum([wire.FRAMING_PER_HEADER + len(name.encode()) + len(value.encode()) for name, value in headers.items()])


def _digest(topic: str, dedup_key: object) -> bytes:
    name = _bytes(dedup_key, "dedup_key")
    if not name:  # such as a form's missing token, which would make every submission a repeat of the first
        raise InvalidEventError("dedup_key is empty. Give each submission its own, or None to allow repeats.")
    return sha256(topic.encode() + b"\0" + name).digest()


def _key(key: object) -> bytes | None:
    if key is None:
        raise InvalidEventError(
            "key=None would lose the event's order. If the key is a generated id, call session.flush() first. "
            "For an event that needs no order, leave key out."
        )
    return None if key is UNSET else _bytes(key, "The key")


def _bytes(key: object, what: str) -> bytes:
    if isinstance(key, bytes):
        return bytes(key)
    if isinstance(key, str):
        return _text(key, what).encode()
    if isinstance(key, UUID):
        return str(key).encode()
    if isinstance(key, int) and not isinstance(key, bool):
        return b"%d" % key
    raise InvalidEventError(f"{what} must be text, an integer, a UUID or bytes, not {type(key).__name__}.")


def _headers(headers: object) -> dict[str, str]:
    if headers is None:
        return {}
    if not isinstance(headers, Mapping):
        raise InvalidEventError(f"headers must be a mapping of names to text, not {type(headers).__name__}.")
    checked = {}
    for given, value in headers.items():
        name = _name(given, "A header's name")
        if wire.is_reserved(name):
            raise InvalidEventError(
                f"The header {name!r:.80} is reserved: content-type and ce_* carry the event itself. Rename it."
            )
        text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
        checked[name] = _text(text, f"The header {name!r:.80}")
    return checked


def _name(value: object, what: str) -> str:
    name = _text(value, what)
    if not name or "\0" in name:
        raise InvalidEventError(f"{what} must not be empty or contain a NUL character.")
    return name


def _text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise InvalidEventError(f"{what} must be text, not {type(value).__name__}. Convert it with str().")
    try:
        return value.encode().decode()
    except UnicodeError:
        raise InvalidEventError(f"{what} is not valid UTF-8 text. Encode binary values as hex or base64.") from None
