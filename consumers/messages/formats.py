"""Other producers' wrappings: structured CloudEvents, and the JSON that Kafka Connect puts around Debezium's."""

from contextlib import suppress

import msgspec
from msgspec import UNSET, Raw, UnsetType

from outbox import wire

STRUCTURED = wire.STRUCTURED.encode()
# The headers that the router's `table.fields.additional.placement` usually names.
DEBEZIUM_TYPES = ("eventType", "type")

_UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeError)
_NOT_ATTRIBUTES = ("data", "data_base64", "datacontenttype")


class _Structured(msgspec.Struct):
    id: str
    source: str
    type: str
    datacontenttype: str | None = None
    data: Raw = Raw()
    data_base64: bytes | UnsetType | None = UNSET


class _WithSchema(msgspec.Struct, forbid_unknown_fields=True):
    schema: dict[str, object] | None
    payload: Raw


def to_binary_mode(value: bytes | None) -> tuple[dict[str, bytes | None], bytes | None]:
    """A structured CloudEvent's attributes as headers, and its data. Raises ValueError if it is not one in JSON."""
    try:
        event = msgspec.json.decode(value or b"", type=_Structured)
        members = msgspec.json.decode(value or b"", type=dict[str, Raw])
        headers = {f"ce_{name}": _unquoted(bytes(raw)) for name, raw in members.items() if name not in _NOT_ATTRIBUTES}
    except _UNREADABLE as error:
        raise ValueError(
            f"The message is not the structured CloudEvent in JSON that it claims to be: {error}."
        ) from None
    data: bytes | None
    if isinstance(event.data_base64, bytes):
        content_type, data = event.datacontenttype or wire.BYTES, event.data_base64
    else:
        content_type, data = event.datacontenttype or wire.JSON, bytes(event.data) or None
        if data and "json" not in content_type.lower():
            data = _unquoted(data)
    given = {name: text for name, text in headers.items() if text is not None}
    return {**given, wire.CONTENT_TYPE: content_type.encode()}, data


def connect_text(raw: bytes) -> bytes:
    """What a column held, whether Connect wrote it as it was, as a JSON string, or as one inside a schema."""
    return _unquoted(_without_schema(raw)) or raw


def connect_json(raw: bytes) -> bytes:
    """The same for a payload, where a string that holds no JSON object or array is itself the value."""
    inner = _unquoted(raw := _without_schema(raw))
    return inner if inner and inner.lstrip()[:1] in (b"{", b"[") else raw


def _without_schema(raw: bytes) -> bytes:
    with suppress(*_UNREADABLE):
        return bytes(msgspec.json.decode(raw, type=_WithSchema).payload)
    return raw


def _unquoted(raw: bytes) -> bytes | None:
    with suppress(*_UNREADABLE):
        text = msgspec.json.decode(raw, type=str | None)
        return None if text is None else text.encode()
    return raw
