"""The changes between two catalogs that would break a reader of either's events."""

from collections.abc import Iterator
from typing import Any

from outbox.console.catalog.document import CLASS, CODEC
from outbox.console.catalog.shapes import Shape, shapes_of

Json = dict[str, Any]


def breaking_changes(old: Json, new: Json) -> Iterator[str]:
    """Only event classes count. What a handler's annotation says of another service's events is no promise."""
    current = _classes(new)
    for (topic, event_type), before in _classes(old).items():
        if (after := current.get((topic, event_type))) is None:
            found = ["the type was removed"]
        elif (codecs := [each.get(CODEC, "JSON") for each in (before, after)])[0] != codecs[1]:
            found = [f"the codec changed from {codecs[0]} to {codecs[1]}"]
        else:
            shapes = shapes_of(before.get("payload", {}), old), shapes_of(after.get("payload", {}), new)
            found = list(_Comparison().of_values("", *shapes))
        yield from (f"{topic}, {event_type}: {each}." for each in found)


def _classes(document: Json) -> dict[tuple[str, str], Json]:
    return {
        (channel["address"], message["name"]): message
        for channel in document["channels"].values()
        for message in channel["messages"].values()
        if CLASS in message
    }


class _Comparison:
    def __init__(self) -> None:
        self._seen: set[tuple[Shape, Shape]] = set()  # a class may hold itself, or be used by several fields

    def of_values(self, path: str, old: list[Shape], new: list[Shape]) -> Iterator[str]:
        if _described(old) != _described(new):
            yield f"{_named(path)} changed from {_described(old)} to {_described(new)}"
            return
        for before, after in zip(_in_order(old), _in_order(new), strict=True):
            if (before, after) not in self._seen:
                self._seen.add((before, after))
                yield from self._of_shapes(path, before, after)

    def _of_shapes(self, path: str, old: Shape, new: Shape) -> Iterator[str]:
        if new.values is not None and old.values is None:
            yield f"{_named(path)} changed from any {old.type} to a list of values"
        elif new.values is not None and (lost := [each for each in old.values or () if each not in new.values]):
            yield f"{_named(path)} lost the value {', '.join(map(repr, lost))}"
        for name, before in old.members.items():
            if name in new.members:
                yield from self.of_values(path + name, before, new.members[name])
            elif not name.endswith("'s number"):
                yield f"{_named(path + name)} was removed"
        for name in sorted(new.required - old.required):
            yield f"{_named(path + name)} {'became required' if name in old.members else 'was added, and is required'}"


def _in_order(shapes: list[Shape]) -> list[Shape]:
    return sorted(shapes, key=lambda shape: (shape.type, shape.tag(), sorted(shape.members)))


def _described(shapes: list[Shape]) -> str:
    return " or ".join(sorted(shape.type for shape in shapes)) or "any type"


def _named(path: str) -> str:
    return f"field {path.removeprefix('.')}" if path else "the payload"
