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

# Upper bounds, in bytes, on what a broker counts besides the texts that the caller chose.
FRAMING = 410  # Kafka's batch and record headers, and our own header names and fixed-size values
FRAMING_PER_HEADER = 8


def is_reserved(header: str) -> bool:
    name = header.lower()
    return name.startswith("ce_") or name == CONTENT_TYPE
