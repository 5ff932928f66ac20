"""The JSON Schema of what `encode` writes for a type. It is draft 7, which AsyncAPI and schema registries all read."""

from collections.abc import Callable, Iterator
from dataclasses import MISSING
from dataclasses import fields as dataclass_fields
from typing import Any

import msgspec
from pydantic import TypeAdapter

from outbox.payload import rows
from outbox.payload.fields import bare, classes_in, fields_of, is_model

Schema = dict[str, Any]

DRAFT_7 = "http://json-schema.org/draft-07/schema#"
DEFINITIONS = "#/definitions/"

_ONE_OR_LIST = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames", "contains"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
)
_BY_NAME = ("properties", "patternProperties", "definitions", "$defs")


def schema_of(declared: Any) -> Schema:
    """Raises TypeError or NameError for a type that has none."""
    definitions: dict[str, Schema] = {}
    root = _Generator(definitions).schema(declared)
    if name := root.get("$ref", "").removeprefix(DEFINITIONS):
        if any(each.get("$ref") == root["$ref"] for each in subschemas({"definitions": definitions})):
            root = msgspec.json.decode(msgspec.json.encode(definitions[name]))  # a copy, since the class holds itself
        else:
            root = definitions.pop(name)
    if definitions:
        root["definitions"] = definitions
    for each in subschemas(root):
        each.pop("discriminator", None)  # OpenAPI's keyword. AsyncAPI has another of the same name
        if "prefixItems" in each:
            each["additionalItems"], each["items"] = each.get("items", False), each.pop("prefixItems")
    return root


def subschemas(schema: object) -> Iterator[Schema]:
    """The schema and all that are inside it. A caller may change each before those inside it are visited."""
    if isinstance(schema, list):
        for each in schema:
            yield from subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword in _ONE_OR_LIST:
            yield from subschemas(schema.get(keyword))
        for keyword in _BY_NAME:
            yield from subschemas(list(schema.get(keyword, {}).values()))


class _Generator:
    """Pydantic describes its models and msgspec the rest. Each may be inside the other, so they share `definitions`."""

    def __init__(self, definitions: dict[str, Schema]) -> None:
        self._definitions = definitions

    def schema(self, declared: Any) -> Schema:
        declared = bare(declared)
        if isinstance(declared, type) and rows.is_mapped_dataclass(declared):
            return self._of_row(declared)
        [root], named = msgspec.json.schema_components(
            [declared], schema_hook=self._unknown_to_msgspec, ref_template=DEFINITIONS + "{name}"
        )
        return self._merged(root, named)

    def _unknown_to_msgspec(self, kind: type) -> Schema:
        if is_model(kind):
            root = TypeAdapter(kind).json_schema(mode="serialization", ref_template=DEFINITIONS + "{model}")
            return self._merged(root, root.pop("$defs", {}))
        bases: tuple[Callable[..., object], ...] = (str, int, float)
        for base in bases:
            if base in kind.__mro__:
                return self.schema(base)
        if kind is object or kind.__name__ == "Mapped":  # msgspec does not pass on what a nested row's column holds
            return {"description": "Any value"}
        raise TypeError(f"JSON Schema cannot describe {kind.__name__}")

    def _of_row(self, kind: Any) -> Schema:
        """msgspec knows nothing of `Mapped[...]`. A related row is described no further, since it may lead back."""
        required = [it.name for it in dataclass_fields(kind) if it.default is MISSING and it.default_factory is MISSING]
        properties = {}
        for field in fields_of(kind) or ():
            is_related = any(map(rows.is_mapped_dataclass, classes_in(field.annotation)))
            properties[field.key] = {} if is_related else self.schema(field.annotation)
        return {"title": kind.__name__, "type": "object", "properties": properties, "required": required}

    def _merged(self, root: Schema, named: dict[str, Schema]) -> Schema:
        """Add the definitions, under another name where a different class has taken theirs."""
        names = {}
        for name, schema in named.items():
            free = name
            while self._definitions.get(free, schema) != schema:
                free += "_"
            names[DEFINITIONS + name] = DEFINITIONS + free
            self._definitions[free] = schema
        for each in subschemas([root, *named.values()]):
            if each.get("$ref") in names:
                each["$ref"] = names[each["$ref"]]
        return root
