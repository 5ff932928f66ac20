"""JSON Schema. The payload is the class's usual JSON, after the schema's id."""

from functools import cached_property
from typing import Any

import msgspec
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from jsonschema import Draft7Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry

from outbox import payload
from outbox.errors import ConfigurationError, InvalidEventError
from outbox.payload.fields import names_of
from outbox.payload.reading import class_reader
from outbox.payload.schemas import DRAFT_7, Schema, schema_of, subschemas
from outbox.schema_registry import json_checks
from outbox.schema_registry.base import Owner, RegistryCodec, Serde, unless_first_call


class JsonSchemaCodec(RegistryCodec):
    """We validate in place of the serializer, which would fetch a remote `$ref` and quote values in its errors."""

    def __init__(self, owner: Owner, subject: str | None, given: Schema | None) -> None:
        super().__init__(owner, subject)
        self._given = given

    def schema(self, kind: type) -> tuple[None, Schema]:
        return None, self._schema

    def check(self) -> None:
        try:
            self._validator.check_schema(self._schema)
        except SchemaError as error:
            raise ConfigurationError(f"The JSON Schema of {self.kind.__name__} is wrong: {error.message}.") from None
        if any(not each.get("$ref", "#").startswith("#") for each in subschemas(self._schema)):
            raise ConfigurationError(
                f"The JSON Schema of {self.kind.__name__} has a $ref to another document. Put that in its definitions."
            )

    @cached_property
    def _schema(self) -> Schema:
        if self._given is not None:
            return self._given
        try:
            schema = schema_of(self.kind)
        except (TypeError, NameError) as error:
            raise ConfigurationError(f"Cannot make a schema from {self.kind.__name__}: {error}. Give one.") from None
        # While an object may have other properties of any type, a registry calls each new field incompatible.
        for each in subschemas(schema):
            if "properties" in each:
                each.setdefault("additionalProperties", False)
        return {"$schema": DRAFT_7, **schema}

    @cached_property
    def _validator(self) -> Any:
        return validator_for(self._schema, Draft7Validator)(self._schema, registry=Registry())

    @cached_property
    def _surely_fits(self) -> json_checks.Check:
        return json_checks.compiled(self._validator)

    def _record_name(self) -> str | None:
        """None for a schema from the class, so that renaming the class does not start a new subject."""
        if names_of(self.kind) is None:
            raise ConfigurationError("the JSON Schema codec is for a dataclass, attrs class, Struct or Pydantic model.")
        return (self._given or {}).get("title")

    def _new_serializer(self, client: SchemaRegistryClient, properties: dict[str, Any]) -> Serde:
        text = msgspec.json.encode(self._schema).decode()
        return JSONSerializer(text, client, unless_first_call, properties | {"validate": False}, json_encode=bytes)

    def _new_deserializer(self, client: SchemaRegistryClient, properties: dict[str, Any]) -> Serde:
        """Without the client, and with a schema that allows anything: the class judges what it can read."""
        return JSONDeserializer("{}", conf=properties | {"validate": False}, json_decode=bytes)

    def _write(self, serializer: Serde, data: Any) -> bytes:
        text = payload.encode(data)[0] or b"null"
        value = msgspec.json.decode(text)
        if not self._surely_fits(value) and (error := best_match(self._validator.iter_errors(value))):
            rule = error.message if error.validator == "required" else f"it breaks the rule {error.validator!r}"
            place = error.json_path.replace("$", self.kind.__name__, 1)
            raise InvalidEventError(f"{place} does not fit its JSON Schema: {rule}. Correct the value or the schema.")
        return bytes(serializer(text, self._context))

    def _instance(self, value: Any) -> Any:
        return class_reader(self.kind)(value)
