"""Turn a message's value into the type that its handler declares."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import msgspec

from outbox import payload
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
    parse = payload.reader(declared)
    return partial(_decode, lambda envelope: parse(envelope.json()))


def custom(decode: Callable[[bytes], Any]) -> Decoder:
    """The user's `decode` function. Its errors are retried, not made `DecodeError`: it may call a schema registry."""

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
