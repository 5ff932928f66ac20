"""Event classes: a topic, type, key and codec, declared once for the code that records and the code that handles."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeVar

from outbox import payload, wire
from outbox.codec import Codec
from outbox.errors import ConfigurationError, InvalidEventError, OutboxError
from outbox.payload import fields, round_trip

C = TypeVar("C", bound=type)


@dataclass(frozen=True, slots=True)
class Declaration:
    kind: type
    topic: str
    type: str
    key: str | Callable[[Any], object] | None  # as it was given
    key_of: Callable[[Any], object] | None
    codec: Codec | None  # None is JSON

    @property
    def name(self) -> str:
        return f"{self.kind.__module__}.{self.kind.__qualname__}"

    def encode(self, instance: object) -> tuple[bytes | None, str | None]:
        """The payload and its content type."""
        if self.codec is None:
            return payload.encode(instance)
        try:
            body = self.codec.encode(instance)
            if not isinstance(body, bytes):
                raise TypeError(f"it returned {type(body).__name__}, not bytes")
            if not self.codec.is_lossless:
                round_trip.compare(instance, self.codec.decode(body, self.kind, {}))
        except OutboxError:
            raise
        except Exception as error:  # only its class is named, since its text may quote the payload
            raise InvalidEventError(
                f"{type(self.codec).__name__} cannot write this {self.kind.__name__} and read it back: it raised "
                f"{type(error).__name__}. Correct the value or the codec."
            ) from error
        return body, self.codec.content_type


# By exact class. A subclass that inherited a declaration would be read as its base class, without its own fields.
declarations: dict[type, Declaration] = {}


def event(
    topic: str,
    *,
    type: str | None = None,
    key: str | Callable[[Any], object] | None = None,
    codec: Codec | None = None,
) -> Callable[[C], C]:
    """Declare a dataclass, attrs class, Struct or Pydantic model as an event. The class itself is not changed.

    `type` is the topic by default. `key` is an attribute's name, a dotted path, or a function of the instance. Without
    one the events keep no order. `codec` is JSON by default.
    """
    if inspect.isclass(topic):
        raise ConfigurationError('@outbox.event needs a topic, as in @outbox.event("orders").')

    def declare(kind: C) -> C:
        try:
            declarations[kind] = _declaration(kind, topic, type, key, codec)
        except ConfigurationError as error:
            name = getattr(kind, "__qualname__", "this")
            raise ConfigurationError(f"Cannot declare {name} as an event: {error}") from None
        return kind

    return declare


def why_undeclared(kind: type) -> str:
    """A sentence for an error, about a class that was given in the place of a topic."""
    if base := next((each for each in kind.__mro__ if each in declarations), None):
        return f"{kind.__name__} does not inherit the declaration of {base.__name__}. Give it its own @outbox.event."
    return f"{kind.__name__} is not an event class. Give a topic, or declare the class with @outbox.event."


def _declaration(
    kind: type, topic: str, event_type: str | None, key: str | Callable[[Any], object] | None, codec: Codec | None
) -> Declaration:
    if not isinstance(kind, type):
        raise ConfigurationError("it is not a class.")
    if kind in declarations:
        raise ConfigurationError("it is declared already. For a second topic or type, declare a subclass.")
    if not wire.is_topic(topic):
        raise ConfigurationError(f"{topic!r:.80} is not a legal topic. {wire.TOPIC_RULE}")
    if event_type is not None and not _is_one_type(event_type):
        raise ConfigurationError('type must be one name with no *, such as "order.placed".')
    if codec is not None and not isinstance(codec, Codec):
        raise ConfigurationError("codec must be an instance of outbox.Codec, such as registry.avro(schema).")
    if codec and (problem := wire.content_type_problem(codec.content_type)):
        raise ConfigurationError(f"its codec's {problem}")
    names = fields.names_of(kind)
    if names is None and codec is None:
        raise ConfigurationError(
            "it is not a dataclass, attrs class, Struct or Pydantic model. Put @outbox.event above @dataclass, "
            "or give a codec."
        )
    topic = str.__str__(topic)  # str() would give a str enum's name, not its value
    event_type = event_type and str.__str__(event_type)
    key_of = _key_function(kind, names, key)
    if event_type is None:
        _refuse_second_without_type(kind, topic)
    return Declaration(kind, topic, event_type or topic, key, key_of, codec and codec.bind(kind, topic, event_type))


def _is_one_type(name: object) -> bool:
    return isinstance(name, str) and name != "" and name.isprintable() and "*" not in name


def _key_function(kind: type, names: list[str] | None, key: object) -> Callable[[Any], object] | None:
    if key is None or callable(key):
        return key
    if not isinstance(key, str):
        raise ConfigurationError("key must be an attribute's name, or a function of the event.")
    first = key.partition(".")[0]
    if names is not None and first not in names and not hasattr(kind, first):
        raise ConfigurationError(f"it has no attribute {first!r} for its key. Its fields are {', '.join(names)}.")
    return attrgetter(key)


def _refuse_second_without_type(kind: type, topic: str) -> None:
    """The handler of each would be given the other's events. A class of the same name is a module loaded again."""
    for other in list(declarations.values()):
        if other.topic == other.type == topic and other.kind.__qualname__ != kind.__qualname__:
            raise ConfigurationError(f"nothing would tell it from {other.name} on topic {topic!r}. Give it a type=.")
