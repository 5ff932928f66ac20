"""A transactional outbox for SQLAlchemy, PostgreSQL and Kafka."""

from outbox.cancelling import acancel, cancel
from outbox.errors import (
    ConfigurationError,
    InvalidEventError,
    OutboxError,
    SchemaError,
    TransactionError,
    UnknownEventError,
)
from outbox.message import Message
from outbox.recording import arecord, arecord_many, record, record_many
from outbox.settings import configure
from outbox.tracking import ConsumerStatus, Progress, Status, astatus, status

__all__ = [
    "ConfigurationError",
    "ConsumerStatus",
    "InvalidEventError",
    "Message",
    "OutboxError",
    "Progress",
    "SchemaError",
    "Status",
    "TransactionError",
    "UnknownEventError",
    "acancel",
    "arecord",
    "arecord_many",
    "astatus",
    "cancel",
    "configure",
    "record",
    "record_many",
    "status",
]
