"""A transactional outbox for SQLAlchemy, PostgreSQL and Kafka."""

from outbox.errors import ConfigurationError, InvalidEventError, OutboxError, SchemaError, TransactionError
from outbox.message import Message
from outbox.recording import arecord, arecord_many, record, record_many
from outbox.settings import configure

__all__ = [
    "ConfigurationError",
    "InvalidEventError",
    "Message",
    "OutboxError",
    "SchemaError",
    "TransactionError",
    "arecord",
    "arecord_many",
    "configure",
    "record",
    "record_many",
]
