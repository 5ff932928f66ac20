"""The event classes and the handlers that have been imported, as AsyncAPI 3."""

import inspect
import re
import sys
from collections.abc import Iterable
from typing import Any

import msgspec

from outbox import wire
from outbox.classes import Declaration
from outbox.consumers.handlers import Handler
from outbox.consumers.running import BaseConsumer
from outbox.errors import ConfigurationError
from outbox.monitoring.subscriptions import matches
from outbox.payload.schemas import schema_of, subschemas

Json = dict[str, Any]

CLASS, CODEC = "x-class", "x-codec"


def imported_consumers() -> list[BaseConsumer]:
    """Those that any module has as a global. `isinstance` is avoided, because it would set off a lazy proxy."""
    namespaces = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    values = (value for namespace in namespaces for value in list(namespace.values()))
    return list({id(value): value for value in values if issubclass(type(value), BaseConsumer)}.values())


def document(title: str, declared: Iterable[Declaration], consumers: Iterable[BaseConsumer]) -> Json:
    """Everything is sorted, so that the document changes only when the application does."""
    channels: Json = {}
    operations: Json = {}
    for declaration in sorted(declared, key=lambda each: (each.topic, each.type, each.name)):
        _add_class(_channel(channels, declaration.topic), declaration)
    handlers = [(consumer.name, handler) for consumer in consumers for handler in consumer.definition.routes]
    handlers.sort(key=lambda each: (each[0], each[1].topic, each[1].type or ""))
    for _, handler in handlers:
        _add_undeclared(_channel(channels, handler.topic), handler)
    for name, handler in handlers:
        operation_id = _free_id(f"{name}.{handler.topic}.{handler.type or 'all'}", operations)
        operations[operation_id] = _operation(name, handler, channels[handler.topic])
    return {
        "asyncapi": "3.0.0",
        "info": {"title": title, "version": "1"},
        "channels": dict(sorted(channels.items())),
        "operations": operations,
    }


def _channel(channels: Json, topic: str) -> Json:
    channel: Json = channels.setdefault(topic, {"address": topic, "messages": {}})
    return channel


def _add_class(channel: Json, declared: Declaration) -> None:
    if others := _messages_for(channel, declared.type):
        raise ConfigurationError(
            f"{channel['messages'][others[0]][CLASS]} and {declared.name} both declare type {declared.type!r} of topic "
            f"{declared.topic!r}. Use one class, or give each its own type."
        )
    codec, kind = declared.codec, declared.kind
    message = {"title": kind.__name__, "contentType": codec.content_type if codec else wire.JSON, CLASS: declared.name}
    if (text := vars(kind).get("__doc__")) and not text.startswith(f"{kind.__name__}("):  # which @dataclass makes up
        message["description"] = inspect.cleandoc(text)
    if declared.key is not None:
        message["x-key"] = declared.key if isinstance(declared.key, str) else "(a function)"
    if codec:
        message[CODEC] = type(codec).__name__
    try:
        schema = codec.schema(kind) if codec else (None, schema_of(kind))
    except (TypeError, NameError) as error:
        raise ConfigurationError(f"Cannot describe {declared.name}: {error}.") from None
    _add_message(channel, declared.type, message, schema)


def _add_undeclared(channel: Json, handler: Handler) -> None:
    """A handler may name a type that no class declares. Its annotation is then all that is known of the payload."""
    if handler.type and not _messages_for(channel, handler.type):
        try:
            schema = None if handler.payload in (Any, bytes) else (None, schema_of(handler.payload))
        except (TypeError, NameError):
            schema = None
        _add_message(channel, handler.type, {}, schema)


def _add_message(channel: Json, event_type: str, about: Json, schema: tuple[str | None, Any] | None) -> None:
    message_id = _free_id(event_type, channel["messages"])
    message = channel["messages"][message_id] = {"name": event_type, **about}
    rule = {"pattern": "^" + re.escape(event_type[:-1])} if event_type.endswith("*") else {"const": event_type}
    message["headers"] = {"type": "object", "properties": {wire.TYPE: {"type": "string", **rule}}}
    if schema is None:
        return
    form, content = schema
    if form is not None:
        message["payload"] = {"schemaFormat": form, "schema": content}
        return
    # A reference within the schema must now start from the root of the whole document.
    message["payload"] = content = msgspec.json.decode(msgspec.json.encode(content))
    content.pop("$id", None)
    for each in subschemas(content):
        if each.get("$ref", "").startswith("#"):
            each["$ref"] = f"{_pointer(channel, message_id)}/payload{each['$ref'][1:]}"


def _operation(consumer: str, handler: Handler, channel: Json) -> Json:
    operation: Json = {
        "action": "receive",
        "summary": f"{consumer} handles it with @{handler.kind} {handler.name}",
        "channel": {"$ref": f"#/channels/{channel['address']}"},
        "bindings": {"kafka": {"groupId": {"type": "string", "enum": [consumer]}}},
        "x-handler": f"{getattr(handler.function, '__module__', '')}.{handler.name}",
    }
    if handler.type:  # without a list, an operation takes all of its channel's messages
        operation["messages"] = [{"$ref": _pointer(channel, each)} for each in _messages_for(channel, handler.type)]
    return operation


def _messages_for(channel: Json, pattern: str) -> list[str]:
    return [message_id for message_id, message in channel["messages"].items() if matches(pattern, message["name"])]


def _pointer(channel: Json, message_id: str) -> str:
    return f"#/channels/{channel['address']}/messages/{message_id}"


def _free_id(name: str, taken: Json) -> str:
    """Only characters that need no escape in a reference."""
    made = re.sub(r"[^A-Za-z0-9._-]", "_", name)
    while made in taken:
        made += "_"
    return made
