"""The wire form: CloudEvents 1.0 in Kafka's binary mode."""

SPEC_VERSION = "ce_specversion"
ID = "ce_id"
SOURCE = "ce_source"
TYPE = "ce_type"
TIME = "ce_time"
SEQUENCE = "ce_sequence"
ORIGIN = "ce_origin"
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


def is_reserved(header: str) -> bool:
    name = header.lower()
    return name.startswith("ce_") or name == CONTENT_TYPE
