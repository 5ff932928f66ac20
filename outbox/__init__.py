"""A transactional outbox for SQLAlchemy, PostgreSQL and Kafka."""

from importlib import import_module
from typing import TYPE_CHECKING

from outbox.errors import (
    ConfigurationError,
    InvalidEventError,
    OutboxError,
    SchemaError,
    TransactionError,
    UnknownEventError,
)

# The public names come from these modules on first use. Some import SQLAlchemy, which the relay has no need to load.
_MODULES = ("settings", "event_status", "codec", "classes", "message", "recording", "cancelling", "status_query")

if TYPE_CHECKING:
    from outbox.cancelling import acancel, cancel
    from outbox.classes import event
    from outbox.codec import Codec
    from outbox.event_status import ConsumerStatus, Progress, Status
    from outbox.message import Message
    from outbox.recording import arecord, arecord_many, record, record_many
    from outbox.settings import configure
    from outbox.status_query import astatus, status
else:

    def __getattr__(name: str) -> object:
        for module in _MODULES if name in __all__ else ():
            if found := getattr(import_module(f"outbox.{module}"), name, None):
                return globals().setdefault(name, found)
        raise AttributeError(f"module 'outbox' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*__all__, *globals()})


__all__ = [
    "Codec",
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
    "event",
    "record",
    "record_many",
    "status",
]
