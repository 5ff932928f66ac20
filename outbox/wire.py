"""The wire form: CloudEvents 1.0 in Kafka's binary mode."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

import msgspec

SPEC_VERSION = "ce_specversion"
ID = "ce_id"
SOURCE = "ce_source"
TYPE = "ce_type"
TIME = "ce_time"
SEQUENCE = "ce_sequence"
ORIGIN = "ce_origin"
MOVED_FROM = "ce_movedfrom"
DUE = "ce_due"
DEADLINE = "ce_deadline"
SCHEDULED_FOR = "ce_scheduledfor"
SUBJECT = "ce_subject"
DATA_SCHEMA = "ce_dataschema"
CONTENT_TYPE = "content-type"
DEBEZIUM_ID = "id"

JSON = "application/json"
BYTES = "application/octet-stream"
STRUCTURED = "application/cloudevents"  # how a content type begins if the value holds the attributes too

TOPIC_RULE = "A topic name is 1 to 249 ASCII letters, digits, '.', '_' or '-', other than '.' and '..'."
_TOPIC = re.compile(r"(?!\.\.?\Z)[A-Za-z0-9._-]{1,249}")
_MEDIA_TYPE = re.compile(r"[\w!#$&^.+-]+/[\w!#$&^.+-]+( *;[ -~]*)?", re.ASCII)

# Upper bounds, in bytes, on what a broker counts besides the texts that the caller chose. Stored events were accepted
# under these, so they cannot rise. With every optional header, Kafka's batch and record headers take up to 77 and our
# header names and fixed-size values 333: there is no room for another header.
FRAMING = 410
FRAMING_PER_HEADER = 8

_OLD_PLACE = rb"\d{1,9}:\d{1,18}:\d{1,9}"  # its numbers fit Kafka's own types
_OLD_PLACES = re.compile(rb"%b(?:,%b)*" % (_OLD_PLACE, _OLD_PLACE))
_LONGEST_MOVED_FROM = 4096  # bytes, which is room for some 200 earlier counts


class OldPlace(NamedTuple):
    """Where a key's earlier events are, after added partitions have moved the key."""

    partition: int
    end: int  # they are all below this offset
    partitions: int  # how many the topic had then


def moved_from(places: Iterable[OldPlace]) -> bytes:
    """The value of the MOVED_FROM header, such as `1:5200:2,0:9100:3`."""
    return b",".join(b"%d:%d:%d" % place for place in places)


def old_places(header: bytes) -> tuple[OldPlace, ...]:
    """What a MOVED_FROM header names. Any producer can set one, so a value that no relay would write names nothing."""
    return _old_places(header) if len(header) <= _LONGEST_MOVED_FROM else ()


@lru_cache(1024)  # a topic has few values, and may have them on its messages for ever
def _old_places(header: bytes) -> tuple[OldPlace, ...]:
    if not _OLD_PLACES.fullmatch(header):
        return ()
    places = tuple(OldPlace(*map(int, entry.split(b":"))) for entry in header.split(b","))
    return places if all(place.partition < place.partitions for place in places) else ()


def is_topic(name: object) -> bool:
    return isinstance(name, str) and _TOPIC.fullmatch(name) is not None


def content_type_problem(given: object) -> str | None:
    if not isinstance(given, str) or not _MEDIA_TYPE.fullmatch(given):
        return "content_type must be a media type, such as text/csv."
    if given.lower().startswith(STRUCTURED):
        return "content_type would have readers take the event's id and type from the payload. Record only its data."
    return None


def is_reserved(header: str) -> bool:
    name = header.lower()
    return name.startswith("ce_") or name == CONTENT_TYPE


class _Binary(msgspec.Struct, forbid_unknown_fields=True):
    """A header's value that is not UTF-8, in the JSON of the events table.

    It is an object because a relay from before binary headers refuses one, and keeps the event as a dead letter. Any
    escape within a string would be published as it stands.
    """

    base64: bytes


_read_text_headers = msgspec.json.Decoder(dict[str, str]).decode
_read_headers = msgspec.json.Decoder(dict[str, str | _Binary]).decode


def headers_to_store(headers: Mapping[str, str | bytes]) -> str:
    stored = {name: value if isinstance(value, str) else _Binary(value) for name, value in headers.items()}
    return msgspec.json.encode(stored).decode()


def stored_headers(stored: str) -> Mapping[str, str | bytes]:
    """Raises ValueError or msgspec.DecodeError for JSON that `headers_to_store` cannot have written."""
    try:
        return _read_text_headers(stored)
    except msgspec.ValidationError:
        return {
            name: value if isinstance(value, str) else value.base64 for name, value in _read_headers(stored).items()
        }


def salvaged_headers(stored: str | None) -> dict[str, bytes]:
    """For showing an event, which may be dead because an INSERT by hand gave it malformed headers."""
    try:
        headers = stored_headers(stored or "{}")
    except (ValueError, msgspec.DecodeError):
        plain = msgspec.json.decode(stored or "{}")
        headers = {name: str(value) for name, value in plain.items()} if isinstance(plain, dict) else {}
    return {name: value.encode() if isinstance(value, str) else value for name, value in headers.items()}


def shown_headers(stored: str | None) -> dict[str, str]:
    return {name: value.decode(errors="backslashreplace") for name, value in salvaged_headers(stored).items()}
