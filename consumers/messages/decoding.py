"""Turn a message's value into the type that its handler declares."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, get_args

import msgspec
from pydantic import BaseModel, TypeAdapter

from outbox.consumers.messages.envelope import Envelope
from outbox.consumers.retry import PermanentError

Decoder = Callable[[Envelope], Any]


class DecodeError(PermanentError):
    """The message is not what the handler declares, so trying again would not help."""


def decoder(declared: Any) -> Decoder:
    """Raises TypeError for a type that JSON cannot be decoded to."""
    if declared in (Any, object):
        return partial(_decode, untyped)
    if declared in (bytes, bytes | None):
        return partial(_decode, lambda envelope: msgspec.convert(envelope.value, declared))
    if _names_a_model(declared):
        parse: Callable[[bytes], Any] = TypeAdapter(declared).validate_json
    else:
        if isinstance(msgspec.inspect.type_info(declared), msgspec.inspect.CustomType):
            raise TypeError("it is not a dataclass, a msgspec Struct, a Pydantic model or a JSON type")
        parse = msgspec.json.Decoder(declared, dec_hook=_inner_model).decode
    return partial(_decode, lambda envelope: parse(envelope.json()))


def custom(decode: Callable[[bytes], Any]) -> Decoder:
    """What it raises is retried like any failure, since it may depend on a schema registry."""

    def read(envelope: Envelope) -> Any:
        value = _decode(attrgetter("value"), envelope)
        return None if value is None else decode(value)

    return read


def untyped(envelope: Envelope) -> Any:
    """JSON, unless the message names another content type."""
    if envelope.value is None or not envelope.is_json:
        return envelope.value
    return msgspec.json.decode(envelope.json())


def _decode(read: Decoder, envelope: Envelope) -> Any:
    if envelope.fault:
        raise DecodeError(envelope.fault)
    try:
        return read(envelope)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        hint = " The message is a tombstone: declare Event[T | None]." if envelope.value is None else ""
        raise DecodeError(f"The payload is not what the handler declares: {error}.{hint}") from None


def _names_a_model(declared: Any) -> bool:
    return any(map(_names_a_model, get_args(declared))) or (
        isinstance(declared, type) and BaseModel in declared.__mro__
    )


def _inner_model(kind: type, value: object) -> object:
    """A Pydantic model inside a dataclass or a Struct."""
    if not issubclass(kind, BaseModel):
        raise TypeError(f"JSON cannot be decoded to {kind.__name__}")
    return kind.model_validate_json(msgspec.json.encode(value))
