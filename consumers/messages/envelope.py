"""A Kafka message of any shape, and the identity, key and deadline that can be read from it. Reading never fails."""

from datetime import UTC, datetime, timedelta
from hashlib import blake2b, sha256
from operator import methodcaller
from typing import Any

import msgspec

from outbox import wire
from outbox.consumers.messages import formats

Headers = dict[str, bytes | None]

_JSON = wire.JSON.encode()
_LONGEST_NAME = 300
_EPOCH = datetime.fromtimestamp(0, UTC)
_YEAR_2000 = datetime(2000, 1, 1, tzinfo=UTC)
_LAST_TIMESTAMP = 253_402_300_799_000  # the end of the year 9999
_USUAL_HEADERS = {wire.SPEC_VERSION, wire.ID, wire.SOURCE, wire.TYPE, wire.TIME, wire.SEQUENCE, wire.CONTENT_TYPE}
_USUAL_HEADERS |= {wire.ORIGIN, wire.MOVED_FROM}
_OWN_HEADERS = _USUAL_HEADERS | {wire.DUE, wire.DEADLINE, wire.SCHEDULED_FOR}
_pack = msgspec.msgpack.Encoder().encode
# For a name that is not UTF-8, headers() sets an error and still returns a list, with a null pointer in it. A direct
# call stops noticing the error once the interpreter has specialised it, and a second call never sets it.
_headers_of = methodcaller("headers")


class Envelope(msgspec.Struct, gc=False):
    """Thousands wait in memory, so the headers are read once, while they are in the processor's cache, and packed."""

    topic: str
    partition: int
    offset: int
    key: bytes | None
    timestamp: int
    _headers: Headers | msgspec.Raw | None  # None if they are unreadable
    value: bytes | None
    ignore_id_header: bool = False

    source: str = ""  # with `id`, in the form that the tables hold. Sources of our own making start with '#'.
    id: str = ""
    type: str = ""
    lane: int = 0  # shared by the events that must keep their order
    time: datetime = _EPOCH
    event_time: datetime = _EPOCH  # from when it could be handled, which every copy of it agrees on
    deadline: datetime | None = None
    scheduled_for: datetime | None = None
    is_json: bool = True  # unless it names another content type
    is_from_debezium: bool = False
    digest: int | None = None  # of its key and value, if only an `id` header identifies it
    leader_epoch: int | None = None  # of the broker that wrote it to the log
    origin: bytes = b""  # its ce_origin header
    moved_from: tuple[wire.OldPlace, ...] = ()  # the other partitions that may have earlier events of its key
    size: int = 0  # the bytes that its producer chose
    fault: str | None = None  # why not even its type can be known
    _others: dict[str, str] | None = None
    _received: tuple[Headers, bytes | None] | None = None  # the headers and value, if they have been unwrapped

    def __post_init__(self) -> None:
        headers = self._headers
        if isinstance(headers, msgspec.Raw):  # a copy of one that has been read
            return
        if headers is None:
            headers = {}
            self.fault = "The message has a header whose name is not UTF-8 text, so none of them can be read."
        else:
            if (form := headers.get(wire.CONTENT_TYPE)) != _JSON and form:
                headers = self._unwrap(headers, form.lower())
            self._headers = packed = msgspec.Raw(_pack(headers))
            self.size = len(packed)
        self.size += len(self.key or b"") + len(self.value or b"")
        self._identify(headers)
        self.event_time = self.time = _plausible_time(headers.get(wire.TIME), self.timestamp)
        self.origin = headers.get(wire.ORIGIN) or b""
        if (moved := headers.get(wire.MOVED_FROM)) and self.key is not None:
            self.moved_from = wire.old_places(moved)
        if not _USUAL_HEADERS.issuperset(headers):
            self._read_the_rest(headers)

    @property
    def headers(self) -> Headers | None:
        return msgspec.msgpack.decode(self._headers) if isinstance(self._headers, msgspec.Raw) else None

    def header(self, name: str) -> bytes | None:
        return (self.headers or {}).get(name)

    def other_headers(self) -> dict[str, str]:
        return self._others.copy() if self._others else {}

    def header_bytes(self) -> dict[str, bytes]:
        """The same headers as `other_headers`, with their values unchanged."""
        headers = self.headers or {}
        return {name: headers[name] or b"" for name in self._others or ()}

    def event_id(self) -> str:
        """The id as its producer wrote it."""
        if not self.id.startswith("#"):
            return self.id
        return text(self.header(wire.ID) or self.header(wire.DEBEZIUM_ID) or b"")

    def key_text(self) -> str | None:
        if self.key is None:
            return None
        return text(formats.connect_text(self.key) if self.is_from_debezium else self.key)

    def json(self) -> bytes:
        if self.value is None:
            return b"null"
        return formats.connect_json(self.value) if self.is_from_debezium else self.value

    def pack(self) -> bytes:
        """What the parked table's other columns do not hold."""
        return _pack((self.timestamp, *(self._received or (self._headers, self.value))))

    def fingerprint(self) -> int:
        """Tells it from any other message that Kafka could have at its offset."""
        return _hash(_pack((self.key, self.pack())))

    def _unwrap(self, headers: Headers, content_type: bytes) -> Headers:
        if content_type.startswith(formats.STRUCTURED):
            try:
                attributes, data = formats.to_binary_mode(self.value)
            except ValueError as error:
                self.fault = str(error)
            else:
                self._received, self.value = (headers, self.value), data
                headers = headers | attributes
        self.is_json = b"json" in (headers[wire.CONTENT_TYPE] or b"").lower()
        return headers

    def _identify(self, headers: Headers) -> None:
        kind = headers.get(wire.TYPE)
        if given := headers.get(wire.ID):
            self.source, self.id = storable(headers.get(wire.SOURCE) or b""), storable(given)
        elif (given := headers.get(wire.DEBEZIUM_ID)) and not self.ignore_id_header:
            self.source, self.id = f"#id:{self.topic}", storable(given)
            self.digest = _hash(_pack((self.key, self.value)))
        else:  # the timestamp tells it from the message at this offset in an earlier topic of the same name
            self.source, self.id = f"#offset:{self.timestamp}", f"{self.topic}/{self.partition}/{self.offset}"
        if given and self.source.startswith(("#id:", "#offset:")):
            self.is_from_debezium = True
            kind = kind or next(filter(None, map(headers.get, formats.DEBEZIUM_TYPES)), None)
        self.type = text(kind) if kind else self.topic
        name = f"\n{self.source}\n{self.id}".encode() if self.key is None else b"\0" + self.key
        self.lane = _hash(self.topic.encode() + name)

    def _read_the_rest(self, headers: Headers) -> None:
        self.event_time = max(self.time, _instant(headers.get(wire.DUE)) or self.time)
        self.deadline = _instant(headers.get(wire.DEADLINE))
        self.scheduled_for = _instant(headers.get(wire.SCHEDULED_FOR))
        self._others = {name: text(value or b"") for name, value in headers.items() if name not in _OWN_HEADERS}


def opened(message: Any, *, ignore_id_header: bool = False) -> Envelope:
    headers: Headers | None
    try:
        headers = dict(_headers_of(message) or ())
    except (UnicodeError, SystemError):
        headers = None
    place = message.topic(), message.partition(), message.offset()
    return Envelope(*place, message.key(), message.timestamp()[1], headers, message.value(), ignore_id_header)


def unpack(topic: str, partition: int, offset: int, key: bytes | None, packed: bytes) -> Envelope:
    return Envelope(topic, partition, offset, None if key is None else bytes(key), *msgspec.msgpack.decode(packed))


def text(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


def storable(name: bytes) -> str:
    """The name itself if any database can index it, and otherwise its digest."""
    if len(name) <= _LONGEST_NAME and name.isascii() and (plain := name.decode()).isprintable() and plain[:1] != "#":
        return plain
    return "#" + sha256(name).hexdigest()


def _hash(content: bytes) -> int:
    return int.from_bytes(blake2b(content, digest_size=8).digest(), signed=True)


def _plausible_time(header: bytes | None, timestamp: int) -> datetime:
    """A time before 2000 comes from an unset field or clock, and would make each new event look like an old copy."""
    if (told := _instant(header)) and told >= _YEAR_2000:
        return told
    stamped = _EPOCH + timedelta(milliseconds=min(max(timestamp, 0), _LAST_TIMESTAMP))
    return stamped if stamped >= _YEAR_2000 else datetime.now(UTC)


def _instant(raw: bytes | None) -> datetime | None:
    try:
        instant = datetime.fromisoformat(raw.decode()) if raw else None
        if instant is None or instant.tzinfo is UTC:
            return instant
        return instant.astimezone(UTC) if instant.tzinfo else None
    except (ValueError, OverflowError):
        return None
