"""Turn a message's value into the type that its handler declares."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import msgspec
from confluent_kafka.serialization import MessageField, SerializationContext

from outbox import payload
from outbox.classes import declarations
from outbox.codec import Codec
from outbox.consumers.messages.envelope import Envelope
from outbox.consumers.retry import PermanentError
from outbox.imports import signature
from outbox.payload.fields import bare
from outbox.schema_registry.outages import registry_outage

Decoder = Callable[[Envelope], Any]
DecodeFunction = Callable[[bytes], Any] | Callable[[bytes, SerializationContext], Any]


class DecodeError(PermanentError):
    """The message is not what the handler declares, so trying again would not help."""


def decoder(declared: Any) -> Decoder:
    """Raises TypeError for a type that JSON cannot be decoded to."""
    if declared in (Any, object):
        return partial(_decode, untyped)
    if declared in (bytes, bytes | None):
        return partial(_decode, lambda envelope: msgspec.convert(envelope.value, declared))
    kinds = [each for each in members(declared) if each is not NoneType]
    if codecs := codecs_in(declared):
        if len(kinds) > 1:
            raise TypeError("a class in it has a codec. Stack one decorator for each class")
        return partial(_decode, partial(_with_codec, codecs[0], kinds[0], NoneType in members(declared)))
    parse = payload.reader(declared)
    return partial(_decode, lambda envelope: parse(envelope.json()))


def codecs_in(declared: Any) -> list[Codec]:
    return [it.codec for kind, it in list(declarations.items()) if it.codec and kind in members(declared)]


def members(declared: Any) -> tuple[Any, ...]:
    """Those of a union, or else the type itself."""
    declared = bare(declared)
    if get_origin(declared) not in (Union, UnionType):
        return (declared,)
    return tuple(member for each in get_args(declared) for member in members(each))


def custom(decode: Callable[..., Any]) -> Decoder:
    """The user's `decode` function. Its errors are retried, not made `DecodeError`: it may call a schema registry."""
    takes_context = _needs_two_arguments(decode)

    def read(envelope: Envelope) -> Any:
        if (value := _decode(attrgetter("value"), envelope)) is None:
            return None
        try:
            return decode(value, _context(envelope)) if takes_context else decode(value)
        except Exception as error:
            if outage := registry_outage(error):
                raise outage from error
            raise

    return read


def _context(envelope: Envelope) -> SerializationContext:
    return SerializationContext(envelope.topic, MessageField.VALUE, {**(envelope.headers or {})})


def _needs_two_arguments(function: Callable[..., Any]) -> bool:
    """An optional second parameter means something else, as in `bytes.decode`."""
    try:
        parameters = signature(function).parameters.values()
    except ValueError:  # it is written in C
        return False
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return sum(each.default is each.empty for each in positional) == 2


def _with_codec(codec: Codec, kind: type, takes_tombstones: bool, envelope: Envelope) -> Any:
    if envelope.value is not None:
        return codec.decode(envelope.value, kind, envelope.headers or {})
    if not takes_tombstones:
        raise ValueError(f"Expected {kind.__name__}, got no value")
    return None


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
