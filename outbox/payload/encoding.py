"""Turn an event's data into the bytes that Kafka will carry."""

import math
from collections import deque
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import msgspec

from outbox import wire
from outbox.errors import InvalidEventError

_BINARY = (bytes, bytearray, memoryview)


def encode(data: object) -> tuple[bytes | None, str | None]:
    """Return the payload and its content type."""
    if data is None:
        return None, None
    if isinstance(data, _BINARY):
        return bytes(data), wire.BYTES
    try:
        payload = _encoder.encode(data)
        # Encoders write a non-finite number as one of these words, so most payloads need no second look.
        # `in` is slower than `find`: it first tries the word as an integer, and fails.
        if payload.find(b"null") >= 0 or payload.find(b"NaN") >= 0 or payload.find(b"Infinity") >= 0:
            _refuse_non_finite(data)
    except InvalidEventError:
        raise
    except RecursionError:
        raise InvalidEventError("The data contains itself or is nested too deeply. Flatten it.") from None
    except UnicodeError:
        raise InvalidEventError("The data has text with a lone surrogate. Repair it, or pass bytes.") from None
    except (TypeError, ValueError, OverflowError, msgspec.MsgspecError) as error:
        raise InvalidEventError(f"The data cannot be sent as JSON: {error}. Convert it, or pass bytes.") from None
    return payload, wire.JSON


def _dump_model(value: Any) -> msgspec.Raw:
    if not hasattr(value, "model_dump_json"):
        raise TypeError(f"it contains a value of type {type(value).__name__}")
    return msgspec.Raw(value.model_dump_json(by_alias=True))


_encoder = msgspec.json.Encoder(enc_hook=_dump_model)


def _open_model(value: Any) -> object:
    """Open a model, and whatever Pydantic accepts inside one that could hold a number."""
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if isinstance(value, float):  # a subclass, such as NumPy's
        return float(value)
    if isinstance(value, Iterator):
        raise TypeError("a model holds an iterator, which can be read only once, where a list would do")
    return list(value) if isinstance(value, deque) else None


def _refuse_non_finite(data: object) -> None:
    unseen = [msgspec.to_builtins(data, builtin_types=[Decimal, bytes], enc_hook=_open_model)]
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
