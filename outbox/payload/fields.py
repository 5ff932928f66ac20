"""The fields of a data class, which in this package means a dataclass, attrs class, Struct or Pydantic model."""

import dataclasses
import inspect
from collections.abc import Callable, Container, Iterator
from dataclasses import MISSING
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, cast, get_args, get_origin, get_type_hints

import msgspec
from pydantic import BaseModel

_Function = TypeVar("_Function", bound=Callable[..., Any])


def per_class(function: _Function) -> _Function:
    """Keep the function's result for each class. The cache is bounded, since some programs make classes as they run."""
    return cast(_Function, lru_cache(maxsize=4096)(function))


class Field(NamedTuple):
    name: str
    key: str  # in the JSON
    annotation: Any
    init: bool = True
    exclude_if: Callable[[Any], bool] | None = None


def is_model(kind: object) -> bool:
    return isinstance(kind, type) and BaseModel in kind.__mro__


@per_class
def fields_of(kind: type[Any]) -> tuple[Field, ...] | None:
    """None if this is not a data class. Fields that the class deliberately leaves out of its JSON are left out here."""
    if is_model(kind):
        if kind is not BaseModel:
            kind.model_rebuild(raise_errors=False)  # resolves forward references, if it has not been used yet
        return tuple(
            Field(name, info.serialization_alias or name, info.annotation, exclude_if=getattr(info, "exclude_if", None))
            for name, info in kind.model_fields.items()
            if not info.exclude
        )
    if issubclass(kind, msgspec.Struct):
        names = zip(kind.__struct_fields__, kind.__struct_encode_fields__, strict=True)
        found = [(name, key, True) for name, key in names]
    elif dataclasses.is_dataclass(kind):
        found = [(each.name, each.name, each.init) for each in dataclasses.fields(kind)]
    elif hasattr(kind, "__attrs_attrs__"):
        # msgspec writes no attribute that starts with "_". One that the constructor takes is data, so its loss counts.
        kept = [each for each in kind.__attrs_attrs__ if each.init or not each.name.startswith("_")]
        found = [(each.name, each.name, each.init) for each in kept]
    else:
        return None
    hints = _hints(kind)
    return tuple(Field(name, key, hints.get(name, Any), init) for name, key, init in found)


def names_of(kind: type[Any]) -> list[str] | None:
    """The names of a data class's fields, or None. Unlike `fields_of`, this is safe while its module is loading.

    A class that only inherits its fields from a dataclass, and annotates more, has not been made a dataclass yet.
    """
    if is_model(kind):
        return list(kind.model_fields)
    if issubclass(kind, msgspec.Struct):
        return list(kind.__struct_fields__)
    if dataclasses.is_dataclass(kind):
        return [each.name for each in dataclasses.fields(kind)] if _is_whole(kind, kind.__dataclass_fields__) else None
    names = [each.name for each in getattr(kind, "__attrs_attrs__", ())]
    return names if "__attrs_attrs__" in vars(kind) or (names and _is_whole(kind, names)) else None


def _is_whole(kind: type, known: Container[str]) -> bool:
    return "__dataclass_fields__" in vars(kind) or all(name in known for name in inspect.get_annotations(kind))


def _hints(kind: type) -> dict[str, Any]:
    try:
        return get_type_hints(kind, include_extras=True)
    except (NameError, TypeError):  # such as a name imported only for type checkers. The class can still be recorded
        return {}


def values_of(instance: object, fields: tuple[Field, ...]) -> Iterator[tuple[Field, Any]]:
    """Each field that is set and meant for the JSON, with its value."""
    # A model's values are taken from its __dict__, because reading a deprecated field as an attribute gives a warning.
    stored = vars(instance) if is_model(type(instance)) else None
    for field in fields:
        value = getattr(instance, field.name, MISSING) if stored is None else stored.get(field.name, MISSING)
        if value is not MISSING and not (field.exclude_if and field.exclude_if(value)):
            yield field, value


def bare(annotation: Any) -> Any:
    """The type behind Annotated, NewType, a `type` statement's alias or SQLAlchemy's Mapped."""
    origin = get_origin(annotation)
    if origin is Annotated or getattr(origin, "__name__", "") in ("Mapped", "Required", "NotRequired", "Final"):
        return bare(get_args(annotation)[0])
    inner = None if isinstance(annotation, type) else getattr(annotation, "__supertype__", None)
    if type(annotation).__name__ == "TypeAliasType":
        inner = annotation.__value__
    return annotation if inner is None else bare(inner)


def classes_in(annotation: Any, *, deep: bool = False) -> list[type]:
    """Every class that an annotation names. With `deep`, also those that the fields of its data classes name."""
    seen: list[Any] = []
    unseen = [annotation]
    while unseen:
        if (each := bare(unseen.pop())) in seen:
            continue
        seen.append(each)
        if (origin := get_origin(each)) is Literal:
            unseen += map(type, get_args(each))
        elif origin:
            unseen += [origin, *get_args(each)]
        elif isinstance(each, type) and issubclass(each, dict | tuple):  # it may be a TypedDict or a NamedTuple
            unseen += _hints(each).values()
        elif isinstance(each, type) and deep:
            unseen += [field.annotation for field in fields_of(each) or ()]
    return [each for each in seen if isinstance(each, type)]
