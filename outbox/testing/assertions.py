"""Choose among recorded events, and say why none or too many were found."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypedDict

import msgspec

from outbox import payload, wire
from outbox.classes import Declaration, declarations, why_undeclared
from outbox.consumers.messages import decoding
from outbox.consumers.messages.envelope import text
from outbox.errors import OutboxError
from outbox.message import Headers, Key
from outbox.payload.fields import fields_of, values_of
from outbox.settings import suggestion
from outbox.testing.recorded import Recorded

MOST_SHOWN, LONGEST_SHOWN = 20, 300

Subject = str | type | object | None  # a topic, an event class, an instance of one, or any event


class Match(TypedDict, total=False):
    """An event must meet every condition that is given. Each is written as for `record`."""

    type: str
    key: Key | None
    """None is a keyless event."""
    data: object
    """The whole payload. `unittest.mock.ANY` may stand for any part of it."""
    headers: Headers
    """The event may have others too."""
    content_type: str | None
    subject: str | None
    dataschema: str | None


class Wanted:
    def __init__(self, subject: Subject, match: Match) -> None:
        if unknown := match.keys() - Match.__annotations__:
            raise OutboxError(f"Cannot match by {min(unknown)}. {suggestion(min(unknown), Match.__annotations__)}")
        given: dict[str, Any] = ({} if subject is None else {"topic": subject}) | dict(match)
        self._declared = _declaration(subject)
        if declared := self._declared:
            given |= {"topic": declared.topic, "type": declared.type}
            if not isinstance(subject, type):
                given.setdefault("data", subject)
        if (key := given.get("key")) is not None:
            given["key"] = text(key) if isinstance(key, bytes) else key if isinstance(key, str) else str(key)
        if headers := given.get("headers"):
            given["headers"] = {name: text(it) if isinstance(it, bytes) else it for name, it in headers.items()}
        self._data = given.get("data")
        if "data" in given:
            given["data"] = _as_received(given["data"])
        self._fields = given

    def among(self, events: Iterable[Recorded]) -> list[Recorded]:
        return [event for event in map(self._decoded, events) if not self._differences(event)]

    def one(self, events: list[Recorded]) -> Recorded:
        __tracebackhide__ = True
        found = self.among(events)
        if len(found) > 1:
            raise AssertionError(f"Expected one event{self}, and found {len(found)}:{listed(map(describe, found))}")
        if not events:
            raise AssertionError(
                f"Expected one event{self}, and none was recorded. Was its transaction rolled back, "
                "or is it still open on another connection?"
            )
        if not found:
            nearest = sorted(map(self._decoded, events), key=lambda event: len(self._differences(event)))
            lines = (f"{describe(each)}\n    {'; '.join(self._differences(each))}" for each in nearest)
            raise AssertionError(f"Expected one event{self}, and none matches. The nearest come first:{listed(lines)}")
        return found[0]

    def none(self, events: list[Recorded]) -> None:
        __tracebackhide__ = True
        if found := self.among(events):
            raise AssertionError(f"Expected no event{self}, and found {len(found)}:{listed(map(describe, found))}")

    def __str__(self) -> str:
        conditions = ", ".join(f"{name}={_short(value)}" for name, value in self._fields.items())
        return conditions and f" with {conditions}"

    def _decoded(self, event: Recorded) -> Recorded:
        """With its data as a handler of the event class would get it."""
        declared = self._declared
        if declared is None or (event.topic, event.type) != (declared.topic, declared.type):
            return event
        return replace(event, data=decoding.decoder(declared.kind | None)(event._message))

    def _differences(self, event: Recorded) -> list[str]:
        headers = {name: value for name, value in event.headers.items() if name in self._fields.get("headers", ())}
        actual = {name: getattr(event, name) for name in self._fields} | {"headers": headers}
        if self._declared and "data" in actual:
            # Equal instances can differ as JSON, since Avro gives a Decimal its scale and a datetime UTC.
            actual["data"] = self._fields["data"] if self._data == event.data else _as_received(event.data)
        return [_difference(name, actual[name], value) for name, value in self._fields.items() if value != actual[name]]


def _declaration(subject: Subject) -> Declaration | None:
    if subject is None or isinstance(subject, str):
        return None
    kind = subject if isinstance(subject, type) else type(subject)
    if kind not in declarations:
        raise OutboxError(why_undeclared(kind))
    return declarations[kind]


def describe(event: Recorded) -> str:
    return f"topic={event.topic!r}, type={event.type!r}, key={_short(event.key)}, data={_short(event.data)}"


def listed(lines: Iterable[str]) -> str:
    every = list(lines)
    rest = [f"and {len(every) - MOST_SHOWN} more"] * (len(every) > MOST_SHOWN)
    return "".join(f"\n  {line}" for line in every[:MOST_SHOWN] + rest)


def _difference(path: str, actual: Any, wanted: Any) -> str:
    """The first place where they differ."""
    if isinstance(actual, dict) and isinstance(wanted, dict):
        for name in wanted | actual:
            if name not in actual or name not in wanted:
                return f"{path}[{name!r}] is {'not expected' if name in actual else 'missing'}"
            if wanted[name] != actual[name]:
                return _difference(f"{path}[{name!r}]", actual[name], wanted[name])
    if isinstance(actual, list) and isinstance(wanted, list) and len(actual) == len(wanted):
        for index, (found, expected) in enumerate(zip(actual, wanted, strict=True)):
            if expected != found:
                return _difference(f"{path}[{index}]", found, expected)
    return f"{path} is {_short(actual)}, not {_short(wanted)}"


def _as_received(data: object, *, nested: bool = False) -> object:
    """The data after a trip through JSON, so that a dataclass or a Decimal equals what was recorded from it.

    A matcher such as `unittest.mock.ANY` cannot be encoded, so it is kept, and the parts around it are converted.
    """
    try:
        body, content_type = payload.encode([data] if nested else data)
    except OutboxError:
        if isinstance(data, dict):
            return {name: _as_received(value, nested=True) for name, value in data.items()}
        if (fields := fields_of(type(data))) is not None:
            return {field.key: _as_received(value, nested=True) for field, value in values_of(data, fields)}
        return [_as_received(value, nested=True) for value in data] if isinstance(data, list | tuple) else data
    decoded: Any = msgspec.json.decode(body) if body and content_type == wire.JSON else body
    return decoded[0] if nested else decoded


def _short(value: object) -> str:
    shown = repr(value)
    return shown if len(shown) <= LONGEST_SHOWN else f"{shown[:LONGEST_SHOWN]}..."
