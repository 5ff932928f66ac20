"""What matters for compatibility in a JSON Schema or an Avro schema, in one form for both."""

from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass(eq=False)
class Shape:
    """One type that a value may have. A value has a list of them: several for a union, and none if it may be anything.

    A class's name is no part of it, since renaming a class changes no payload.
    """

    type: str
    values: list[Any] | None = None  # an enum's
    members: dict[str, list["Shape"]] = field(default_factory=dict)  # by the end of their path, as in ".id" or "[]"
    required: set[str] = field(default_factory=set)

    def tag(self) -> list[tuple[str, str]]:
        """The constant fields, which tell the members of a tagged union apart."""
        constants = ((name, it[0].values) for name, it in self.members.items() if len(it) == 1)
        return sorted((name, repr(values)) for name, values in constants if values and len(values) == 1)


def shapes_of(payload: Json, document: Json) -> list[Shape]:
    if "avro" in payload.get("schemaFormat", ""):
        return _AvroReader().read(payload["schema"], "")
    return [] if "schemaFormat" in payload else _JsonSchemaReader(document).read(payload)


class _JsonSchemaReader:
    def __init__(self, document: Json) -> None:
        self._document = document
        self._seen: dict[int, list[Shape]] = {}  # a class may hold itself

    def read(self, schema: Any) -> list[Shape]:
        if not isinstance(schema, dict):
            return []
        if id(schema) in self._seen:
            return self._seen[id(schema)]
        shapes = self._seen[id(schema)] = []
        if "$ref" in schema:
            shapes += self.read(self._target(schema["$ref"]))
        for branch in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
            shapes += self.read(branch)
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        own = [Shape(_with_details(name, schema), values) for name in _types_of(schema, values)]
        shapes += own
        for part in schema.get("allOf", ()):
            _intersect(shapes, self.read(part))
        for shape in own:
            if shape.type.startswith(("object", "array")):
                self._add_members(shape, schema)
        return shapes

    def _add_members(self, shape: Shape, schema: Json) -> None:
        properties = schema.get("properties", {})
        for name, inner in properties.items():
            shape.members[f".{name}"] = self.read(inner)
            if isinstance(inner, dict) and "x-field-number" in inner:  # Protobuf knows a field only by its number
                shape.members[f".{name}'s number"] = [Shape(str(inner["x-field-number"]))]
        # Pydantic marks a computed field as read-only. It is always written, and no reader needs it.
        computed = {name for name, inner in properties.items() if isinstance(inner, dict) and inner.get("readOnly")}
        shape.required |= {f".{name}" for name in schema.get("required", ()) if name not in computed}
        if isinstance(items := schema.get("items"), list):
            places = {f"[{place}]": self.read(each) for place, each in enumerate(items)}
            shape.members |= places
            shape.required |= places.keys()
        elif shape.type.startswith("array"):
            shape.members["[]"] = self.read(items)
        elif not properties:
            shape.members["[]"] = self.read(schema.get("additionalProperties"))

    def _target(self, reference: str) -> Any:
        found: Any = self._document
        for step in reference.split("/")[1:]:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        return found


_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


def _types_of(schema: Json, values: list[Any] | None) -> list[str]:
    if "type" in schema:
        return [schema["type"]] if isinstance(schema["type"], str) else list(schema["type"])
    if values:
        return sorted({_JSON_TYPES.get(type(each), "object") for each in values})
    return ["object"] if "properties" in schema else []


def _with_details(name: str, schema: Json) -> str:
    detail = name != "null" and (schema.get("format") or schema.get("contentEncoding"))
    return f"{name} ({detail})" if detail else name


def _intersect(shapes: list[Shape], part: list[Shape]) -> None:
    """A part of an `allOf` adds its fields to what is known so far."""
    if not shapes:
        shapes += [Shape(each.type, each.values) for each in part]
    for shape in shapes:
        for each in (each for each in part if each.type == shape.type):
            shape.members |= each.members
            shape.required |= each.required


class _AvroReader:
    def __init__(self) -> None:
        self._named: dict[str, Shape] = {}

    def read(self, schema: Any, namespace: str) -> list[Shape]:
        if isinstance(schema, list):
            return [shape for branch in schema for shape in self.read(branch, namespace)]
        if isinstance(schema, str):
            return [self._named.get(f"{namespace}.{schema}") or self._named.get(schema) or Shape(schema)]
        details = [str(schema[key]) for key in ("logicalType", "precision", "scale", "size") if key in schema]
        shape = Shape(schema["type"], schema.get("symbols"))
        if "name" in schema:  # unlike a class's, this name counts: Avro refuses to read one name as another
            inherited, _, name = schema["name"].rpartition(".")
            namespace = inherited or schema.get("namespace", namespace)
            self._named[f"{namespace}.{name}"] = shape
            details.insert(0, name)
        shape.type += f" ({', '.join(details)})" if details else ""
        for each in schema.get("fields", ()):
            shape.members[f".{each['name']}"] = self.read(each["type"], namespace)
            if "default" not in each:
                shape.required.add(f".{each['name']}")
        if inner := schema.get("items") or schema.get("values"):
            shape.members["[]"] = self.read(inner, namespace)
        return [shape]
