"""Turn an event's data into the bytes that Kafka will carry."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

import msgspec

from outbox import wire
from outbox.errors import InvalidEventError
from outbox.imports import is_instance
from outbox.payload import round_trip, values

_BINARY = (bytes, bytearray, memoryview)


def encode(data: object) -> tuple[bytes | None, str | None]:
    """Return the payload and its content type. Refuses data that JSON would silently change."""
    if data is None:
        return None, None
    if isinstance(data, _BINARY):
        return bytes(data), wire.BYTES
    try:
        in_doubt = values.inspect(data)
        payload = _encoder.encode(data)
        # Encoders write a non-finite number as one of these words, so a payload without them has none.
        # `in` is slower than `find`: it first tries the word as an integer, and fails.
        if payload.find(b"null") >= 0 or payload.find(b"NaN") >= 0 or payload.find(b"Infinity") >= 0:
            _refuse_non_finite(data)
        for instance in in_doubt:
            round_trip.check(instance, payload if instance is data else _encoder.encode(instance))
    except InvalidEventError:
        raise
    except RecursionError:
        raise InvalidEventError("The data contains itself or is nested too deeply. Flatten it.") from None
    except UnicodeError:
        raise InvalidEventError("The data has text with a lone surrogate. Repair it, or pass bytes.") from None
    except (TypeError, ValueError, OverflowError, msgspec.MsgspecError) as error:
        raise InvalidEventError(f"The data cannot be sent as JSON: {error}. Convert it, or pass bytes.") from None
    return payload, wire.JSON


def _encodable(value: Any) -> object:
    """msgspec calls this for each value whose exact type it does not know."""
    if hasattr(value, "model_dump_json"):
        return msgspec.Raw(value.model_dump_json(by_alias=True))
    if (plain := _as_builtin(value)) is None:
        raise TypeError(f"it contains a value of type {type(value).__name__}")
    return plain


_encoder = msgspec.json.Encoder(enc_hook=_encodable)


def _as_builtin(value: object) -> object:
    """The plain value of a mapping, or of a subclass of str, int or float, whatever it overrides. Otherwise None."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return int.__int__(value)
    if isinstance(value, float):
        return float.__float__(value)
    # Django's lazy strings, such as gettext_lazy's. A lazy value has the methods of the type that it stands for.
    if is_instance(value, "django.utils.functional", "Promise") and hasattr(value, "casefold"):
        return str.__str__(str(value))
    return dict(value.items()) if isinstance(value, Mapping) else None


def _searchable(value: Any) -> object:
    """Like `_encodable`, but keeps the numbers inside a model, and inside the containers that only Pydantic encodes."""
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if isinstance(value, Iterator):
        raise TypeError("a model holds an iterator, which can be read only once, where a list would do")
    return list(value) if isinstance(value, deque) else _as_builtin(value)


def _refuse_non_finite(data: object) -> None:
    unseen = [msgspec.to_builtins(data, builtin_types=[Decimal, bytes], enc_hook=_searchable)]
    while unseen:
        value = unseen.pop()
        if isinstance(value, dict):
            unseen.extend(value.values())
        elif isinstance(value, list | tuple):
            unseen.extend(value)
        elif (isinstance(value, float) and not math.isfinite(value)) or (
            isinstance(value, Decimal) and not value.is_finite()
        ):
            raise InvalidEventError("The data contains NaN or infinity, which JSON lacks. Use None or text instead.")
