"""How an event class becomes a message's value, and back, when that is not plain JSON."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from outbox import wire


class Codec(ABC):
    """Subclass this for a format of your own. `outbox.schema_registry` has Avro, Protobuf and JSON Schema."""

    content_type: str = wire.BYTES
    is_lossless: bool = False
    """Whether `encode` itself refuses whatever `decode` would change. If not, `record` decodes each event to check."""

    @abstractmethod
    def encode(self, data: Any) -> bytes:
        """This runs inside the caller's transaction, so it must not wait on a network."""

    @abstractmethod
    def decode(self, payload: bytes, kind: type, headers: Mapping[str, bytes | None]) -> Any:
        """Return an instance of `kind`. A ValueError makes a dead letter at once, and any other error is retried."""

    def bind(self, kind: type, topic: str, type: str | None) -> "Codec":
        """Called when a class is declared with this codec. Returns the codec that the class will use."""
        return self

    def schema(self, kind: type) -> tuple[str | None, Any] | None:
        """For `outbox catalog`: AsyncAPI's name of the schema's format, or None for JSON Schema, and the schema."""
        return None
