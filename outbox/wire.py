"""The wire form: CloudEvents 1.0 in Kafka's binary mode."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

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
CONTENT_TYPE = "content-type"
DEBEZIUM_ID = "id"

JSON = "application/json"
BYTES = "application/octet-stream"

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


def is_reserved(header: str) -> bool:
    name = header.lower()
    return name.startswith("ce_") or name == CONTENT_TYPE
