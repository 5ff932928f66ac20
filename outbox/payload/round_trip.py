"""Refuse an instance of a data class that a handler would read back, with the same class, as something else.

Most classes are judged once, by their declarations. Validators, custom serializers, unions and the like can change
one value and not the next, so an instance of such a class is decoded again and compared.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin
from uuid import UUID

from pydantic import BaseModel

from outbox.errors import InvalidEventError
from outbox.payload import aliases, reading, rows
from outbox.payload.fields import classes_in, fields_of, is_model, per_class, values_of

_EXACT_TYPES = (str, int, float, bool, NoneType, bytes, Decimal, UUID, date, datetime, time, timedelta, ...)
_EXACT_CONTAINERS = (list, tuple, set, frozenset, dict)
_CLASS_HOOKS = {"__post_init__", "__attrs_post_init__", "__pydantic_fields__"}  # the last marks a Pydantic dataclass
_MODEL_HOOKS = {"__init__", "model_post_init", "model_dump_json", "__get_pydantic_core_schema__"}
_HARMLESS_CONFIG = {
    *("alias_generator", "populate_by_name", "validate_by_name", "validate_by_alias", "serialize_by_alias"),
    *("extra", "frozen", "from_attributes", "json_schema_extra", "strict", "title", "validate_assignment"),
}


def is_needed(kind: type) -> bool:
    """Whether instances of this data class must be tried one by one."""
    nested = _nested_if_exact(kind)
    if nested is None:
        return _reader(kind) is not None
    # A field may hold an instance of a subclass, which would be read as the class that the field declares.
    return any(map(type.__subclasses__, nested))


@per_class
def _nested_if_exact(kind: type) -> list[type] | None:
    """The data classes that this one's fields name, if the declarations show that they all keep every value."""
    fields = fields_of(kind) or ()
    nested = [each for field in fields for each in classes_in(field.annotation, deep=True) if fields_of(each)]
    return nested if all(map(_is_exact_class, [kind, *nested])) else None


def _is_exact_class(kind: type) -> bool:
    fields = fields_of(kind) or ()
    if rows.is_row(kind) or not all(field.init and _is_exact_type(field.annotation) for field in fields):
        return False
    if is_model(kind):
        return _is_exact_model(kind)
    is_computed = any(isinstance(getattr(kind, field.name, None), property) for field in fields)
    has_private = any(field.name.startswith("_") for field in fields)
    return not (is_computed or has_private or _CLASS_HOOKS.intersection(dir(kind)))


def _is_exact_model(model: type[BaseModel]) -> bool:
    decorators, fields = model.__pydantic_decorators__, fields_of(model) or ()
    own_classes = [each for each in model.__mro__ if each not in BaseModel.__mro__]
    metadata = [each for info in model.model_fields.values() for each in info.metadata]
    return not (
        any((decorators.validators, decorators.field_validators, decorators.root_validators))
        or any((decorators.model_validators, decorators.field_serializers, decorators.model_serializers))
        or any(_MODEL_HOOKS.intersection(vars(each)) for each in own_classes)
        or model.model_config.keys() - _HARMLESS_CONFIG
        or model.model_config.get("extra") == "allow"
        or any(type(each).__module__ != "annotated_types" for each in metadata)  # those only constrain
        or any(aliases.paths_of(model, field.name)[0] != [field.key] for field in fields)
        or len({field.key for field in fields}) < len(fields)
    )


def _is_exact_type(annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return len(arguments) == 2 and NoneType in arguments and all(map(_is_exact_type, arguments))
    if origin in _EXACT_CONTAINERS:
        return bool(arguments) and all(map(_is_exact_type, arguments))
    if isinstance(annotation, type) and (issubclass(annotation, Enum) or fields_of(annotation)):
        return True  # a data class is judged separately
    return origin is Literal or annotation in _EXACT_TYPES


@per_class
def _reader(kind: type) -> reading.Reader | None:
    if rows.is_mapped_dataclass(kind):  # reading restores each value, and making a row could set off ORM listeners
        return None
    try:
        return reading.reader(kind)
    except Exception:  # no handler can declare this class, so none can misread it
        return None


def check(instance: object, text: bytes) -> None:
    """Raise `InvalidEventError` if the instance's JSON is read as another value."""
    read = _reader(type(instance))
    try:
        again = read(text) if read else instance
    except Exception:
        # A handler would fail as loudly. The class may be meant only for writing, as when it excludes a required field.
        return
    compare(instance, again)


def compare(recorded: object, read: object) -> None:
    """Raise `InvalidEventError`, naming the first field that differs."""
    _compare(recorded, read, type(recorded).__name__, (type(recorded),))


def _compare(recorded: Any, read: Any, place: str, declared: tuple[type, ...]) -> None:
    """`declared` has the classes that the field's annotation names."""
    if fields_of(type(recorded)) is not None:
        _compare_instances(recorded, read, place, declared)
    elif isinstance(recorded, Mapping) and isinstance(read, Mapping):
        _compare_mappings(recorded, read, place, declared)
    elif isinstance(recorded, list | tuple | deque) and isinstance(read, list | tuple | deque):
        _compare_in_order(recorded, read, place, declared)
    elif isinstance(recorded, set | frozenset) and isinstance(read, set | frozenset):
        if any(isinstance(each, declared) for each in recorded - read):
            raise _changed(place, "some of its members are read as others")
    elif hasattr(recorded, "get_secret_value"):
        if not (_is_equal(recorded, read) or _is_equal(recorded.get_secret_value(), read)):
            raise _changed(place, "a secret is written as asterisks", "Exclude it, or reveal it in a field_serializer")
    elif _is_equal(recorded, read):
        return
    elif type(recorded) is type(read):
        raise _changed(place, "a validator, serializer, alias, codec or setting of the class changes it on the way")
    # A value of a type that the field does not name, such as a Decimal under Any, is promised only its JSON form.
    elif isinstance(recorded, declared):
        raise _changed_type(place, recorded, read)


def _compare_instances(recorded: Any, read: Any, place: str, declared: tuple[type, ...]) -> None:
    if not isinstance(recorded, type(read)) or fields_of(type(read)) is None:
        if isinstance(recorded, declared):
            raise _changed_type(place, recorded, read)
        return
    kind, read_fields = type(recorded), fields_of(type(read)) or ()
    read_values = {field.name: value for field, value in values_of(read, read_fields)}
    for field, value in values_of(recorded, fields_of(kind) or ()):
        inner = f"{place}.{field.name}"
        if field.name not in _declared(type(read)):
            cause = f"this {kind.__name__} is read as the {type(read).__name__} that its field declares"
            raise _changed(inner, cause, "Declare a tagged union of the subclasses, or pass the declared class")
        _compare(value, read_values.get(field.name), inner, _declared(kind)[field.name])
    if extras := getattr(recorded, "__pydantic_extra__", None):
        kept = {name: value for name, value in (read.model_extra or {}).items() if name in extras}
        _compare_mappings(extras, kept, f"{place}.model_extra", ())


def _compare_mappings(recorded: Mapping[Any, Any], read: Mapping[Any, Any], place: str, declared: Any) -> None:
    if recorded.keys() == read.keys():
        _compare_in_order(recorded.values(), [read[key] for key in recorded], place, declared)
    else:
        _compare_in_order(recorded.items(), read.items(), place, declared)


def _compare_in_order(recorded: Iterable[Any], read: Iterable[Any], place: str, declared: tuple[type, ...]) -> None:
    ours, theirs = list(recorded), list(read)
    if len(ours) != len(theirs):
        raise _changed(place, f"its {len(ours)} items are read as {len(theirs)}")
    for one, other in zip(ours, theirs, strict=True):
        _compare(one, other, place, declared)


def _is_equal(recorded: Any, read: Any) -> bool:
    if isinstance(recorded, datetime) and isinstance(read, datetime) and recorded.tzinfo and read.tzinfo:
        return not recorded - read  # in the hour that a clock change repeats, == is false between any two zones
    has_equality = any("__eq__" in vars(each) for each in type(recorded).__mro__[:-1])
    if type(recorded) is type(read) and not has_equality and not isinstance(recorded, Enum):
        return True  # the class compares only by identity, so a change cannot be seen
    with suppress(Exception):  # such as an array, whose == gives an array
        return bool(recorded == read)
    return True


@per_class
def _declared(kind: type) -> dict[str, tuple[type, ...]]:
    """For each field, the classes whose instances it promises to give back as they are."""
    # With this setting a model turns every Enum into its value. Only a default escapes that until it is read.
    dropped = Enum if getattr(kind, "model_config", {}).get("use_enum_values") else ()
    return {
        field.name: tuple(
            each for each in classes_in(field.annotation) if _is_specific(each) and not issubclass(each, dropped)
        )
        for field in fields_of(kind) or ()
    }


def _is_specific(kind: type) -> bool:
    try:
        return not isinstance(object(), kind)
    except TypeError:  # Any, a TypedDict or a Protocol
        return False


def _changed_type(place: str, recorded: object, read: object) -> InvalidEventError:
    cause = f"this {type(recorded).__name__} is read as {type(read).__name__}"
    return _changed(place, cause, "Declare one type for the field, or a tagged union")


def _changed(place: str, cause: str, fix: str = "Make the class read what it writes") -> InvalidEventError:
    """The message has no values, because it may be logged."""
    return InvalidEventError(
        f"A handler would not read {place} as it is recorded: {cause}. {fix}. "
        "If no handler reads it with this class, record a dict instead."
    )
