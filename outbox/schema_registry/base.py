"""What the three formats share: a subject, a serializer that has its schema's id already, and a deserializer."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from typing import Any, Protocol, Self

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.error import SchemaRegistryError
from confluent_kafka.serialization import MessageField, SerializationContext

from outbox.codec import Codec
from outbox.errors import ConfigurationError, OutboxError
from outbox.schema_registry.clients import Clients, raising_outages

Serde = Any  # one of confluent-kafka's serializers or deserializers, whose constructors have no types


class Owner(Protocol):
    clients: Clients
    register: bool

    def add(self, codec: "RegistryCodec") -> None: ...

    def why_unprepared(self, codec: "RegistryCodec") -> OutboxError: ...


class NoValue(Exception):
    """Ends a serializer's first call once it has the schema's id, which it fetches before it looks at the value."""


class RegistryCodec(Codec):
    """Its content type is plain bytes: with the schema's id in front, the payload is not what other types promise."""

    is_lossless = True
    kind: Any
    subject: str
    _context: SerializationContext

    def __init__(self, owner: Owner, subject: str | None) -> None:
        self._owner, self._chosen_subject = owner, subject
        self._serializer: Serde | None = None
        self._deserializer: tuple[SchemaRegistryClient, Serde] | None = None

    def bind(self, kind: type, topic: str, type: str | None) -> Self:
        """A registry holds each subject to one line of schemas, so several types on a topic need a subject each."""
        bound = copy(self)
        bound.kind, bound._context = kind, SerializationContext(topic, MessageField.VALUE)
        name = bound._record_name()
        bound.subject = self._chosen_subject or f"{topic}-{'value' if type is None else name or type}"
        self._owner.add(bound)
        return bound

    @property
    def is_prepared(self) -> bool:
        return self._serializer is not None

    def check(self) -> None:
        """Raise `ConfigurationError` if the class does not fit the schema. Its module must have finished loading."""

    def prepare(self, client: SchemaRegistryClient) -> None:
        properties = self._properties() | {"auto.register.schemas": self._owner.register}
        try:
            with raising_outages():
                serializer = self._new_serializer(client, properties)
                with suppress(NoValue):
                    self._call_first(serializer)
        except SchemaRegistryError as error:
            fix = "Make the change compatible" if self._owner.register else "Register it first"
            raise ConfigurationError(
                f"The schema registry refuses the schema of {self.kind.__name__} under the subject {self.subject!r}: "
                f"{error}. {fix}, or give the codec another subject=."
            ) from None
        self._serializer = serializer

    def encode(self, data: Any) -> bytes:
        if self._serializer is None:
            raise self._owner.why_unprepared(self)
        return self._write(self._serializer, data)

    def decode(self, payload: bytes, kind: type, headers: Mapping[str, bytes | None]) -> Any:
        client = self._owner.clients.lasting()
        if self._deserializer is None or self._deserializer[0] is not client:
            self._deserializer = client, self._new_deserializer(client, self._properties())
        context = SerializationContext(self._context.topic, MessageField.VALUE, {**headers})  # one may have the id
        try:
            with raising_outages():
                value = self._deserializer[1](payload, context)
        except (OutboxError, SchemaRegistryError):  # an unknown id is retried: a replica of the registry may be behind
            raise
        except Exception as error:  # bytes that are not of the format can make its parser raise anything
            raise ValueError(f"{type(error).__name__} in reading it with {self.subject!r}: {error}") from None
        return self._instance(value)

    def _properties(self) -> dict[str, Any]:
        return {"subject.name.strategy": lambda context, record_name: self.subject}

    def _call_first(self, serializer: Serde) -> None:
        serializer(NoValue, self._context)

    @abstractmethod
    def _record_name(self) -> str | None:
        """The schema's own name. Raises `ConfigurationError` if the class or the schema is of the wrong sort."""

    @abstractmethod
    def _new_serializer(self, client: SchemaRegistryClient, properties: dict[str, Any]) -> Serde: ...

    @abstractmethod
    def _new_deserializer(self, client: SchemaRegistryClient, properties: dict[str, Any]) -> Serde: ...

    @abstractmethod
    def _write(self, serializer: Serde, data: Any) -> bytes: ...

    @abstractmethod
    def _instance(self, value: Any) -> Any:
        """What the deserializer gave, as an instance of the class."""


def unless_first_call(value: Any, context: SerializationContext) -> Any:
    """A serializer's `to_dict`."""
    if value is NoValue:
        raise NoValue
    return value
