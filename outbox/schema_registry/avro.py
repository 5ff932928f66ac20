"""Avro. A value goes by way of the class's usual JSON, so aliases, serializers and validators all apply."""

from io import BytesIO
from typing import Any

import fastavro
import msgspec
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer

from outbox import payload
from outbox.errors import ConfigurationError, InvalidEventError
from outbox.payload import round_trip
from outbox.payload.fields import classes_in, fields_of, is_model, names_of
from outbox.payload.reading import class_reader
from outbox.schema_registry import avro_values
from outbox.schema_registry.base import Owner, RegistryCodec, Serde, unless_first_call

_ID_BYTES = 5  # a zero, and the schema's id


class AvroCodec(RegistryCodec):
    def __init__(self, owner: Owner, subject: str | None, schema: dict[str, Any]) -> None:
        super().__init__(owner, subject)
        named: dict[str, Any] = {}
        try:
            self._parsed: Any = fastavro.parse_schema(schema, named)
        except Exception as error:  # a KeyError, among others
            raise ConfigurationError(f"The Avro schema is wrong: {type(error).__name__}: {error}.") from None
        if schema["type"] != "record" or not schema.get("fields"):
            raise ConfigurationError("The Avro schema of an event must be a record, with at least one field.")
        self._schema, self._text = schema, msgspec.json.encode(schema).decode()
        self._convert = avro_values.converter(self._parsed, named)

    def schema(self, kind: type) -> tuple[str, Any]:
        return "application/vnd.apache.avro+json;version=1.9.0", self._schema

    def check(self) -> None:
        name, known = self.kind.__name__, {field["name"] for field in self._schema["fields"]}
        if lost := [field.key for field in fields_of(self.kind) or () if field.key not in known]:
            raise ConfigurationError(f"The Avro schema of {name} has no field {lost[0]!r}. Add it, or exclude it.")
        for model in filter(is_model, classes_in(self.kind, deep=True)):
            config = getattr(model, "model_config", {})
            has_bytes = any(bytes in classes_in(field.annotation) for field in fields_of(model) or ())
            if has_bytes and not config.get("ser_json_bytes") == config.get("val_json_bytes") == "base64":
                raise ConfigurationError(
                    f'{model.__name__} has bytes. For Avro, set its ser_json_bytes and val_json_bytes to "base64".'
                )

    def _record_name(self) -> str:
        if names_of(self.kind) is None:
            raise ConfigurationError("the Avro codec is for a dataclass, attrs class, Struct or Pydantic model.")
        return str(self._parsed["name"])

    def _new_serializer(self, client: SchemaRegistryClient, properties: dict[str, Any]) -> Serde:
        return AvroSerializer(client, self._text, unless_first_call, properties)

    def _new_deserializer(self, client: SchemaRegistryClient, properties: dict[str, Any]) -> Serde:
        return AvroDeserializer(client, self._text, conf=properties)

    def _write(self, serializer: Serde, data: Any) -> bytes:
        doubts: avro_values.Doubts = []
        try:
            record = self._convert(msgspec.json.decode(payload.encode(data)[0] or b"null"), doubts)
        except avro_values.Mismatch as mismatch:
            raise InvalidEventError(
                f"{self.kind.__name__}{mismatch.path} does not fit its Avro schema, which expects {mismatch.expected}. "
                "Correct the value or the schema."
            ) from None
        body = bytes(serializer(record, self._context))
        if doubts:
            self._check_round_trip(data, body)
        return body

    def _check_round_trip(self, data: Any, body: bytes) -> None:
        """Not with the deserializer, which may ask the registry for the schema."""
        record = fastavro.schemaless_reader(BytesIO(body[_ID_BYTES:]), self._parsed, None)
        try:
            read = self._instance(record)
        except (ValueError, msgspec.DecodeError) as error:
            if _reads_its_own_json(data):
                raise InvalidEventError(
                    f"{self.kind.__name__} cannot read what its Avro schema makes of it, as when an integer is kept "
                    "as a double. Give each field the same type in both."
                ) from error
        else:
            try:
                round_trip.compare(data, read)
            except InvalidEventError as change:
                advice = "With Avro, give the field a type that holds the value, or round the value first."
                raise InvalidEventError(f"{change} {advice}") from None

    def _instance(self, value: Any) -> Any:
        return class_reader(self.kind)(msgspec.json.encode(value))


def _reads_its_own_json(data: object) -> bool:
    """A class that does not, as when it excludes a required field, is meant only for writing."""
    try:
        class_reader(type(data))(payload.encode(data)[0] or b"null")
    except (ValueError, msgspec.DecodeError):
        return False
    return True
