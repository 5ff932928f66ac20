"""Let a Pydantic model read its own JSON.

A model writes a field under its serialization alias and looks for it under its validation alias. Where the two
differ, Pydantic does not find the value, and silently uses the default. So such values are moved before it looks.
"""

from collections.abc import Mapping
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import msgspec
from msgspec import Raw
from pydantic import AliasChoices, AliasPath, BaseModel, RootModel

from outbox.payload.fields import Field, bare, fields_of, is_model, per_class

Path = list[str | int]

# The values stay as raw JSON, so that no number loses a digit on the way.
_members = msgspec.json.Decoder(dict[str, Raw]).decode
_items = msgspec.json.Decoder(list[Raw]).decode


def needs_rewriting(kind: type) -> bool:
    return is_model(kind) and bool(_moves(kind) or _forbidden(kind))


def rewritten(declared: Any, text: bytes) -> bytes:
    """The JSON with each value where the `declared` type looks for it. What it could already find does not move."""
    return msgspec.json.encode(_rewritten(declared, Raw(text.strip())))


def _rewritten(declared: Any, raw: Raw) -> object:
    declared, opening = bare(declared), _opening(raw)
    if opening not in (b"{", b"["):
        return raw
    kind, arguments = get_origin(declared) or declared, get_args(declared)
    if kind in (Union, UnionType):
        return _rewritten(max(arguments, key=lambda member: _fit(member, raw)), raw)
    if not isinstance(kind, type):
        return raw
    if is_model(kind) and issubclass(kind, RootModel):
        return _rewritten(kind.model_fields["root"].annotation, raw)
    if opening == b"[":
        items = _items(raw)
        each = arguments if kind is tuple and len(arguments) == len(items) and ... not in arguments else None
        return list(map(_rewritten, each or arguments[:1] * len(items), items)) if arguments else raw
    if fields := fields_of(kind):
        return _rewritten_object(kind, fields, _members(raw))
    if issubclass(kind, Mapping) and arguments:
        return {key: _rewritten(arguments[-1], value) for key, value in _members(raw).items()}
    return raw


def _rewritten_object(kind: type, fields: tuple[Field, ...], members: dict[str, Any]) -> dict[str, Any]:
    given = dict(members)
    members |= {field.key: _rewritten(field.annotation, given[field.key]) for field in fields if field.key in given}
    if not is_model(kind):
        return members
    for key in _forbidden(kind):
        members.pop(key, None)
    moving = [
        (paths[0], members.pop(key))
        for key, paths in _moves(kind).items()
        if key in given and not any(_has(given, path) for path in paths)
    ]
    for path, value in moving:
        _put(members, path, value)
    return members


def _opening(raw: Raw) -> bytes:
    return bytes(memoryview(raw)[:1])


def _fit(member: Any, raw: Raw) -> tuple[bool, bool, int]:
    """How likely it is that this member of a union wrote the JSON: by its shape, then its tags, then its keys."""
    kind = get_origin(bare(member)) or bare(member)
    fields = fields_of(kind) if isinstance(kind, type) else None
    is_object = _opening(raw) == b"{"
    if not (fields and is_object):
        is_mapping = isinstance(kind, type) and issubclass(kind, Mapping)
        return bool(get_args(bare(member))) and is_mapping == is_object, False, 0
    members = _members(raw)
    tags = [field for field in fields if get_origin(bare(field.annotation)) is Literal and field.key in members]
    tags_agree = all(msgspec.json.decode(members[tag.key]) in _written(bare(tag.annotation)) for tag in tags)
    return True, tags_agree, -len(members.keys() ^ {field.key for field in fields})


def _written(literal: Any) -> list[object]:
    return [getattr(each, "value", each) for each in get_args(literal)]  # a tag may be a member of an Enum


@per_class
def _moves(model: type[BaseModel]) -> dict[str, list[Path]]:
    """For each key that the model writes and does not read, the places where it looks for that field."""
    if _reads_raw_input(model):
        return {}
    looked_at = {name: paths_of(model, name) for name in model.model_fields}
    read = [path for paths in looked_at.values() for path in paths]
    return {field.key: looked_at[field.name] for field in fields_of(model) or () if [field.key] not in read}


@per_class
def _forbidden(model: type[BaseModel]) -> list[str]:
    """The keys of computed fields, if the model would reject them as extras."""
    if model.model_config.get("extra") != "forbid" or _reads_raw_input(model):
        return []
    return [info.alias or name for name, info in model.model_computed_fields.items()]


def _reads_raw_input(model: type[BaseModel]) -> bool:
    """Such a validator may itself look for the keys as they were written."""
    return any(each.info.mode != "after" for each in model.__pydantic_decorators__.model_validators.values())


def paths_of(model: type[BaseModel], name: str) -> list[Path]:
    """Where the model looks for a field, in order."""
    config, alias = model.model_config, model.model_fields[name].validation_alias
    if alias is None or config.get("validate_by_alias") is False:
        return [[name]]
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    paths: list[Path] = [choice.path if isinstance(choice, AliasPath) else [choice] for choice in choices]
    return [*paths, [name]] if config.get("populate_by_name") or config.get("validate_by_name") else paths


def _has(members: dict[str, Raw], path: Path) -> bool:
    try:
        found: Any = msgspec.json.decode(members[str(path[0])])
        for step in path[1:]:
            found = found[step]
    except (LookupError, TypeError):
        return False
    return True


def _put(container: Any, path: Path, value: object) -> None:
    """Make whichever objects and arrays the path goes through, and keep what they already have."""
    step, *rest = path
    if isinstance(step, int):
        container += [None] * (max(step + 1, -step) - len(container))
    if not rest:
        container[step] = value
        return
    inner = container[step] if isinstance(step, int) else container.get(step)
    inner = msgspec.json.decode(inner) if isinstance(inner, Raw) else inner
    wanted = list if isinstance(rest[0], int) else dict
    container[step] = inner if isinstance(inner, wanted) else wanted()
    _put(container[step], rest, value)
