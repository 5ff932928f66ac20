"""A quick test of a value against a JSON Schema, since jsonschema interprets its schema anew for every value.

The common keywords are compiled to functions, and a subschema with any other is left to jsonschema. A check may refuse
a valid value, such as 1.0 for an integer, and never accepts an invalid one. So only a refusal needs a second opinion.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from outbox.payload.schemas import Schema

Check = Callable[[Any], bool]

_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
}
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "format", "contentEncoding", "readOnly", "deprecated"),
    *("definitions", "$defs", "$comment"),
}
_OF_OBJECTS = {"properties", "required", "additionalProperties"}
# For each keyword, the types that it applies to, what it measures, and how that must compare with its value.
_BOUNDS: dict[str, tuple[tuple[type, ...], Callable[[Any], Any], Callable[[Any, Any], bool]]] = {
    "minimum": (_TYPES["number"], operator.pos, operator.ge),
    "maximum": (_TYPES["number"], operator.pos, operator.le),
    "minLength": ((str,), len, operator.ge),
    "maxLength": ((str,), len, operator.le),
    "minItems": ((list,), len, operator.ge),
    "maxItems": ((list,), len, operator.le),
}
_KNOWN = {*_ANNOTATIONS, *_OF_OBJECTS, *_BOUNDS, "type", "enum", "items", "anyOf", "$ref"}


def compiled(validator: Any) -> Check:
    """`validator` is jsonschema's, for a schema that has been checked."""
    root = {keyword: value for keyword, value in validator.schema.items() if keyword not in ("$schema", "$id")}
    return _Compiler(validator).compile(root)


class _Compiler:
    def __init__(self, validator: Any) -> None:
        self._validator = validator
        self._referenced: dict[str, Check] = {}

    def compile(self, schema: Schema | bool) -> Check:
        if isinstance(schema, bool):
            return lambda value: schema
        if any(keyword.startswith("$") or keyword == "id" for keyword in schema.keys() - _KNOWN):
            return lambda value: False  # it may change what the references inside it mean
        if schema.keys() - _KNOWN or isinstance(schema.get("items"), list):
            is_valid: Check = self._validator.evolve(schema=schema).is_valid
            return is_valid
        checks = [partial(_is_within, *_BOUNDS[keyword], schema[keyword]) for keyword in _BOUNDS if keyword in schema]
        every: list[Check] = [*checks, *self._structural(schema)]
        return every[0] if len(every) == 1 else partial(_passes_all, every)

    def _structural(self, schema: Schema) -> list[Check]:
        checks: list[Check] = []
        if names := schema.get("type"):
            kinds = {kind for name in ([names] if isinstance(names, str) else names) for kind in _TYPES[name]}
            checks.append(lambda value: type(value) in kinds)
        if "enum" in schema:
            allowed = [(type(each), each) for each in schema["enum"] if not isinstance(each, list | dict)]
            checks.append(lambda value: (type(value), value) in allowed)
        if "items" in schema:
            item = self.compile(schema["items"])
            checks.append(lambda value: type(value) is not list or all(map(item, value)))
        if "anyOf" in schema:
            branches = list(map(self.compile, schema["anyOf"]))
            checks.append(lambda value: any(branch(value) for branch in branches))
        if "$ref" in schema:
            checks.append(self._reference(schema["$ref"]))
        if _OF_OBJECTS & schema.keys():
            named = {name: self.compile(each) for name, each in schema.get("properties", {}).items()}
            others = self.compile(schema.get("additionalProperties", True))
            checks.append(partial(_has_properties, frozenset(schema.get("required", ())), named, others))
        return checks

    def _reference(self, reference: str) -> Check:
        if reference not in self._referenced:
            self._referenced[reference] = lambda value: False  # until it is compiled, since it may refer to itself
            section, _, name = reference.removeprefix("#/").partition("/")
            if section in ("definitions", "$defs") and not set(name) & set("/~%"):
                self._referenced[reference] = self.compile(self._validator.schema.get(section, {}).get(name, False))
        return lambda value: self._referenced[reference](value)


def _passes_all(checks: list[Check], value: Any) -> bool:
    return all(check(value) for check in checks)


def _is_within(kinds: tuple[type, ...], measure: Any, compare: Any, bound: float, value: Any) -> bool:
    return type(value) not in kinds or bool(compare(measure(value), bound))


def _has_properties(required: frozenset[str], named: dict[str, Check], others: Check, value: Any) -> bool:
    if type(value) is not dict:
        return True
    return value.keys() >= required and all(named.get(name, others)(member) for name, member in value.items())
