"""Decode JSON to a declared type. Handlers read with this, and `record` tries it on classes that might not survive."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import NoneType
from typing import Any, get_args, get_origin

import msgspec
from pydantic import RootModel, TypeAdapter, ValidationError

from outbox.payload import aliases, rows
from outbox.payload.fields import bare, classes_in, fields_of, is_model, per_class, values_of

Reader = Callable[[bytes], Any]


def reader(declared: Any) -> Reader:
    """Raises TypeError for a type that JSON cannot be decoded to. The reader raises ValueError or msgspec's errors."""
    named = classes_in(declared, deep=True)
    if any(map(rows.is_mapped_dataclass, named)):
        return _row_reader(declared)
    read = _pydantic_reader(declared, named) if _names_a_model(declared) else _msgspec_reader(declared)
    return partial(_read_and_restore, read) if any(map(_needs_restoring, named)) else read


class_reader = per_class(reader)


def _names_a_model(declared: Any) -> bool:
    return is_model(declared) or any(map(_names_a_model, get_args(declared)))


def _pydantic_reader(declared: Any, named: list[type]) -> Reader:
    validate = TypeAdapter(declared).validate_json
    if any(map(aliases.needs_rewriting, named)):
        return lambda text: validate(aliases.rewritten(declared, text))
    return validate


def _msgspec_reader(declared: Any) -> Reader:
    if isinstance(msgspec.inspect.type_info(declared), msgspec.inspect.CustomType):
        raise TypeError("it is not a dataclass, a msgspec Struct, a Pydantic model or a JSON type")
    return msgspec.json.Decoder(declared, dec_hook=_unknown_to_msgspec).decode


def _unknown_to_msgspec(kind: Any, value: object) -> object:
    """A field of a dataclass or a Struct that is a Pydantic model, or a subclass of str, int or float."""
    if is_model(kind):
        return class_reader(kind)(msgspec.json.encode(value))
    for base in (str, int, float):
        if base in getattr(kind, "__mro__", ()):
            return kind(msgspec.convert(value, base))
    raise TypeError(f"JSON cannot be decoded to {getattr(kind, '__name__', kind)}")


def _row_reader(declared: Any) -> Reader:
    """msgspec knows nothing of `Mapped[...]`, and would make a row without the state that SQLAlchemy keeps in it."""
    declared = bare(declared)
    others = [each for each in get_args(declared) if each is not NoneType]
    if isinstance(declared, type) and rows.is_mapped_dataclass(declared):
        return partial(_read_row, declared)
    if len(others) == 1 and get_origin(declared) is list:
        read_item = reader(others[0])
        return lambda text: [read_item(bytes(item)) for item in msgspec.json.decode(text, type=list[msgspec.Raw])]
    if len(others) == 1 and NoneType in get_args(declared):
        read = reader(others[0])
        return lambda text: None if text.strip() == b"null" else read(text)
    raise TypeError("a mapped dataclass can be read only alone, in a list or in another. Declare a plain dataclass")


def _read_row(kind: type, text: bytes) -> object:
    fields = fields_of(kind) or ()
    members = {key: bytes(raw) for key, raw in msgspec.json.decode(text, type=dict[str, msgspec.Raw]).items()}
    values = {
        # Any column can be None until the row is flushed.
        field.name: None if members[field.key] == b"null" else _field_reader(kind, field.name)(members[field.key])
        for field in fields
        if field.key in members
    }
    return rows.build(kind, fields, values)


@per_class
def _field_reader(kind: type, name: str) -> Reader:
    [annotation] = [field.annotation for field in fields_of(kind) or () if field.name == name]
    return reader(bare(annotation))


def _needs_restoring(kind: type) -> bool:
    return rows.is_row(kind) or not all(field.init for field in fields_of(kind) or ())


def _read_and_restore(read: Reader, text: bytes) -> Any:
    value = read(text)
    _restore(value, msgspec.json.decode(text))
    return value


def _restore(value: Any, written: Any) -> None:
    """Mend, in place, the two kinds of field that decoding gets wrong. `written` is the same value as plain JSON."""
    kind = type(value)
    if (fields := fields_of(kind)) is not None:
        members = {"root": written} if isinstance(value, RootModel) else written
        for field, inner in values_of(value, fields if isinstance(members, dict) else ()):
            if rows.is_row(kind):
                _convert_column(value, field.name, inner)
            elif not field.init and field.key in members and field.annotation is not Any:
                _undo_post_init(value, field.name, members[field.key])
            _restore(inner, members.get(field.key))
    elif isinstance(value, dict) and isinstance(written, dict):
        _restore(list(value.values()), list(written.values()))
    elif isinstance(value, list | tuple) and isinstance(written, list) and len(value) == len(written):
        for each, each_written in zip(value, written, strict=True):
            _restore(each, each_written)


def _convert_column(row: object, name: str, value: object) -> None:
    """A SQLModel table model validates nothing, so its dates, decimals and UUIDs have been left as text."""
    with suppress(ValidationError):  # the recorded row was not validated either, and may have had this very value
        converted = _adapter(type(row), name).validate_python(value)
        if type(converted) is not type(value) or converted != value:
            setattr(row, name, converted)


def _undo_post_init(instance: object, name: str, written: object) -> None:
    """Decoding runs `__post_init__` again, which may have given a field with init=False a new id or time."""
    with suppress(TypeError, ValueError, msgspec.DecodeError):  # `record` then sees the difference, and refuses
        if msgspec.json.decode(msgspec.json.encode(getattr(instance, name))) != written:
            recorded = _field_reader(type(instance), name)(msgspec.json.encode(written))
            object.__setattr__(instance, name, recorded)  # the class may be frozen


@per_class
def _adapter(model: Any, name: str) -> TypeAdapter[Any]:
    try:
        return TypeAdapter(model.model_fields[name].annotation)
    except TypeError:  # a type that only this model's arbitrary_types_allowed permits
        return TypeAdapter(Any)
