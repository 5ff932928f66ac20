"""An event as the caller gives it, and its checked form as a row of the events table."""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import datetime, timedelta
from hashlib import sha256
from typing import Any, NamedTuple, TypedDict
from uuid import UUID

from msgspec import UNSET, UnsetType
from uuid_utils.compat import uuid7

from outbox import payload, timing, wire
from outbox.classes import Declaration, declarations, why_undeclared
from outbox.errors import InvalidEventError, UnknownEventError
from outbox.settings import Settings
from outbox.wire import TOPIC_RULE as TOPIC_RULE
from outbox.wire import is_topic as is_topic

Key = str | int | UUID | bytes
Headers = Mapping[str, str | bytes]

_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:[!-~]+")


class RecordOptions(TypedDict, total=False):
    """The keywords of `record`, for the functions that pass them on."""

    key: Key | UnsetType
    type: str | None
    headers: Headers | None
    delay: timedelta | None
    at: datetime | None
    deadline: timedelta | datetime | None
    dedup_key: Key | None
    content_type: str | None
    subject: str | None
    dataschema: str | None


@dataclass(slots=True)
class Message:
    """One event for `record_many`. The fields are the arguments of `record`."""

    topic: str | Any  # or an instance of an event class, with no `data`
    data: object = UNSET
    _: KW_ONLY
    key: Key | UnsetType = UNSET
    type: str | None = None
    headers: Headers | None = None
    delay: timedelta | None = None
    at: datetime | None = None
    deadline: timedelta | datetime | None = None
    dedup_key: Key | None = None
    content_type: str | None = None
    subject: str | None = None
    dataschema: str | None = None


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


def prepare(
    message: object, settings: Settings, trace: Mapping[str, str] | None = None, defaults: Headers | None = None
) -> tuple[UUID, EventRow, int]:
    """Check a Message or an instance of an event class, and give it its id. Returns the id, the row and its wire size.

    The `trace` headers are added unless the caller has set one of them, or they do not fit. The `defaults`, from
    `checked_headers`, are added where the caller has no header of that name.
    """
    if not isinstance(message, Message):
        if type(message) not in declarations:
            raise InvalidEventError(f"Expected outbox.Message(topic, data, ...). {why_undeclared(type(message))}")
        message = Message(message)
    topic, kind, key, body, content_type = _content(message)
    headers = {} if message.headers is None else checked_headers(message.headers)
    if defaults:
        headers = {**defaults, **headers}
    if message.subject is not None or message.dataschema is not None:
        headers |= _attributes(message)

    source, limit = settings.source, settings.max_event_bytes
    size = wire.FRAMING + len(source) + len(kind.encode()) + len(key or b"") + len(body or b"")
    size += _size_of(headers) if headers else 0
    if message.content_type is not None:
        content_type = _chosen_content_type(message.content_type, content_type)
    if content_type is not wire.JSON:  # FRAMING has room for either of our own two
        size += max(0, len(content_type or "") - len(wire.BYTES))
    if trace and trace.keys().isdisjoint(headers) and size + _size_of(trace) <= limit:
        headers |= trace
    if size > limit:
        raise InvalidEventError(
            f"The event is {size:,} bytes with its key and headers, over the size limit of "
            f"{limit:,}. Store the content elsewhere and send a reference, "
            "or raise max_event_bytes together with the topic's max.message.bytes."
        )
    event_id = uuid7()
    stored_headers = wire.headers_to_store(headers) if headers else None
    times = timing.times(message.delay, message.at, message.deadline)
    digest = None if message.dedup_key is None else _digest(topic, message.dedup_key)
    hex_id = event_id.int.to_bytes(16).hex()
    row = EventRow(hex_id, topic, key, kind, source, content_type, stored_headers, body, *times, digest)
    return event_id, row, size


def topic_of(message: object) -> str | None:
    """None if `prepare` will refuse it for its topic."""
    given = message.topic if isinstance(message, Message) else message
    if declared := declarations.get(type(given)):
        return declared.topic
    return str.__str__(given) if isinstance(given, str) and is_topic(given) else None


def event_id_of(given: object) -> str:
    """Check an id here, because a malformed one would abort the caller's transaction in the database."""
    try:
        return str(UUID(str(given)))
    except ValueError:
        raise UnknownEventError(f"{given!r:.80} is not an event's id. Pass the UUID that record() returned.") from None


def _content(message: Message) -> tuple[str, str, bytes | None, bytes | None, str | None]:
    """The topic, type, key, payload and content type."""
    data = message.topic if message.data is UNSET else message.data
    if declared := declarations.get(type(data)):
        _refuse_other_route(message, declared)
        key = _key(message.key) if message.key is not UNSET else declared_key(declared, data)
        return declared.topic, declared.type, key, *declared.encode(data)
    if message.data is UNSET:
        raise InvalidEventError(_why_no_data(data))
    if not is_topic(message.topic):
        raise InvalidEventError(f"{_shown(message.topic)} is not a legal topic. {TOPIC_RULE}")
    topic = str.__str__(message.topic)  # str() would give a str enum's name, not its value
    kind = topic if message.type is None else _name(message.type, "The type")
    return topic, kind, _key(message.key), *payload.encode(data)


def _shown(topic: object) -> str:
    """Only text is quoted. Anything else in the place of a topic may be a payload."""
    return f"{topic!r:.80}" if isinstance(topic, str | bytes | None) else f"An instance of {type(topic).__name__}"


def _why_no_data(first: object) -> str:
    if isinstance(first, str):
        return "The data is missing. Pass it after the topic, or None for a tombstone."
    if isinstance(first, type):
        return f"Pass an instance of {first.__name__}, not the class."
    return why_undeclared(type(first))


def _refuse_other_route(message: Message, declared: Declaration) -> None:
    """The class's handlers would never see the event."""
    if (message.data is not UNSET and message.topic != declared.topic) or message.type not in (None, declared.type):
        raise InvalidEventError(
            f"{declared.kind.__name__} is declared with topic {declared.topic!r} and type {declared.type!r}. "
            "Leave both out of the call. For another topic or type, declare a subclass."
        )


def declared_key(declared: Declaration, instance: object) -> bytes | None:
    if declared.key_of is None:
        return None
    try:
        key = declared.key_of(instance)
    except AttributeError as error:
        raise InvalidEventError(f"Cannot read the key of {declared.kind.__name__}: {error}.") from error
    if key is None:
        raise InvalidEventError(
            f"The key of this {declared.kind.__name__} is None, which would lose its order. "
            "If it is a generated id, call session.flush() first."
        )
    return _bytes(key, "The key")


def _attributes(message: Message) -> dict[str, str]:
    """CloudEvents' optional attributes, which are stored and sent as headers."""
    found = {}
    if message.subject is not None:
        found[wire.SUBJECT] = _name(message.subject, "The subject")
    if message.dataschema is not None:
        found[wire.DATA_SCHEMA] = uri = _text(message.dataschema, "dataschema")
        if not _URI.fullmatch(uri):
            raise InvalidEventError("dataschema must be an absolute URI, such as https://example.com/order.json.")
    return found


def _chosen_content_type(chosen: str, encoded_as: str | None) -> str:
    if problem := wire.content_type_problem(chosen):
        raise InvalidEventError(problem)
    if encoded_as == wire.JSON and "json" not in chosen.lower():
        raise InvalidEventError(
            f"This data is sent as JSON, which content_type={chosen!r:.80} would deny. Encode it, and pass the bytes."
        )
    return str.__str__(chosen)


def _size_of(headers: Headers) -> int:
    size = wire.FRAMING_PER_HEADER * len(headers)
    for name, value in headers.items():
        size += len(name.encode()) + len(value.encode() if isinstance(value, str) else value)
    return size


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


def key_bytes(key: object) -> bytes:
    """A key as Kafka gets it."""
    return _bytes(key, "The key")


def _bytes(key: object, what: str) -> bytes:
    if isinstance(key, int) and not isinstance(key, bool):
        return b"%d" % key
    if isinstance(key, bytes):
        return bytes(key)
    if isinstance(key, str):
        return _text(key, what).encode()
    if isinstance(key, UUID):
        return str(key).encode()
    raise InvalidEventError(f"{what} must be text, an integer, a UUID or bytes, not {type(key).__name__}.")


def checked_headers(headers: object) -> dict[str, str | bytes]:
    """A value stays bytes only if it is not UTF-8, so that as few events as possible need the binary form."""
    if headers is None:
        return {}
    if not isinstance(headers, Mapping):
        raise InvalidEventError(f"headers must be a mapping of names to text or bytes, not {type(headers).__name__}.")
    checked: dict[str, str | bytes] = {}
    for given, value in headers.items():
        name = _name(given, "A header's name")
        if wire.is_reserved(name):
            raise InvalidEventError(
                f"The header {name!r:.80} is reserved: content-type and ce_* carry the event itself. Rename it, "
                "or pass content_type=, subject= or dataschema=."
            )
        checked[name] = _text_if_utf8(value) if isinstance(value, bytes) else _text(value, f"The header {name!r:.80}")
    return checked


def _text_if_utf8(value: bytes) -> str | bytes:
    try:
        return value.decode()
    except UnicodeError:
        return bytes(value)


def _name(value: object, what: str) -> str:
    name = _text(value, what)
    if not name or "\0" in name:
        raise InvalidEventError(f"{what} must not be empty or contain a NUL character.")
    return name


def _text(value: object, what: str) -> str:
    if type(value) is str and value.isascii():
        return value
    if not isinstance(value, str):
        raise InvalidEventError(f"{what} must be text, not {type(value).__name__}. Convert it with str().")
    try:
        return value.encode().decode()
    except UnicodeError:
        raise InvalidEventError(f"{what} is not valid UTF-8 text. Encode binary values as hex or base64.") from None
