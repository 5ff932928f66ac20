"""Protobuf. The event class is the generated message class, so nothing is converted and nothing can be lost."""

from contextlib import suppress
from typing import Any

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from google.protobuf.descriptor_pb2 import FieldDescriptorProto
from google.protobuf.message import EncodeError, Message

from outbox.errors import ConfigurationError, InvalidEventError
from outbox.payload.schemas import DEFINITIONS, Schema
from outbox.schema_registry.base import RegistryCodec, Serde

_JSON_TYPES = {"bool": "boolean", "string": "string", "bytes": "string", "float": "number", "double": "number"}


class ProtobufCodec(RegistryCodec):
    def schema(self, kind: type) -> tuple[None, Schema]:
        """The fields as JSON Schema, since a generated class does not keep the text of its .proto file."""
        definitions: dict[str, Schema] = {}
        root = _message_schema(self.kind.DESCRIPTOR, definitions)
        return None, root | ({"definitions": definitions} if definitions else {})

    def _record_name(self) -> str:
        if not issubclass(self.kind, Message):
            raise ConfigurationError("the Protobuf codec is for a message class that protoc has generated.")
        return str(self.kind.DESCRIPTOR.full_name)

    def _new_serializer(self, client: SchemaRegistryClient, properties: dict[str, Any]) -> Serde:
        return ProtobufSerializer(self.kind, client, properties)

    def _call_first(self, serializer: Serde) -> None:
        with suppress(EncodeError):  # proto2's required fields are not set
            serializer(self.kind(), self._context)

    def _new_deserializer(self, client: SchemaRegistryClient, properties: dict[str, Any]) -> Serde:
        """Without the client: a generated class reads every compatible version, and so needs no registry."""
        return ProtobufDeserializer(self.kind, properties)

    def _write(self, serializer: Serde, data: Any) -> bytes:
        try:
            return bytes(serializer(data, self._context))
        except EncodeError as error:
            raise InvalidEventError(f"{error}. Set them.") from None

    def _instance(self, value: Any) -> Any:
        return value


def _message_schema(descriptor: Any, definitions: dict[str, Schema]) -> Schema:
    properties = {}
    for field in descriptor.fields:
        one = _field_schema(field, definitions)
        properties[field.name] = ({"type": "array", "items": one} if _has_label(field, "repeated") else one) | {
            "x-field-number": field.number
        }
    required = [field.name for field in descriptor.fields if _has_label(field, "required")]
    return {"title": descriptor.full_name, "type": "object", "properties": properties, "required": required}


def _has_label(field: Any, label: str) -> bool:
    """Protobuf 6 has both ways to ask. Earlier releases have only `label`, and later ones only `is_repeated`."""
    if hasattr(field, f"is_{label}"):
        return bool(getattr(field, f"is_{label}"))
    return bool(field.label == FieldDescriptorProto.Label.Value(f"LABEL_{label.upper()}"))


def _field_schema(field: Any, definitions: dict[str, Schema]) -> Schema:
    if message := field.message_type:
        if message.full_name not in definitions:
            definitions[message.full_name] = {}  # first, because the message may hold itself
            definitions[message.full_name] = _message_schema(message, definitions)
        return {"$ref": DEFINITIONS + message.full_name}
    if field.enum_type:
        return {"type": "string", "enum": [value.name for value in field.enum_type.values]}
    name = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    return {"type": _JSON_TYPES.get(name, "integer"), "format": name}
