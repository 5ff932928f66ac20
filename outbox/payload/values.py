"""One pass over the data before it is encoded, for the losses that depend on a value and not on its class."""

from collections import deque
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from outbox.errors import InvalidEventError
from outbox.payload import round_trip, rows
from outbox.payload.fields import fields_of, values_of

_SCALARS = frozenset({str, int, float, bool, type(None), Decimal, UUID, date, timedelta, bytes})
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_MINUTE = timedelta(minutes=1)


def inspect(data: object) -> list[object]:
    """Load what ORM rows lack, and refuse what JSON would change.

    Returns the outermost instances of data classes that `round_trip.check` must try.
    """
    walk = _Walk()
    walk.visit((data,), "The data", is_covered=False)
    return walk.in_doubt


class _Walk:
    def __init__(self) -> None:
        self.in_doubt: list[object] = []
        self._entered: set[int] = set()

    def visit(self, values: Iterable[Any], place: str, is_covered: bool) -> None:
        """`place` is for messages. `is_covered` means that the values are inside an instance that will be tried."""
        for value in values:
            kind = type(value)
            if kind in _SCALARS:
                continue
            if kind is dict:  # the commonest case, which the last branch would reach more slowly
                _check_keys(value, place)
                self.visit(value.values(), place, is_covered)
            elif fields_of(kind) is not None:
                self._visit_instance(value, is_covered)
            elif isinstance(value, _COLLECTIONS):
                self.visit(value, place, is_covered)
            elif isinstance(value, datetime | time):
                _check_offset(value, place)
            elif isinstance(value, Mapping):
                _check_keys(value, place)
                self.visit(value.values(), place, is_covered)

    def _visit_instance(self, instance: object, is_covered: bool) -> None:
        # Instances may refer to each other in a circle, if a custom serializer writes only an id for one of them.
        if id(instance) in self._entered:
            return
        self._entered.add(id(instance))
        kind = type(instance)
        fields = fields_of(kind) or ()
        if rows.is_row(kind):
            rows.load(instance, fields)
        if not is_covered and round_trip.is_needed(kind):
            self.in_doubt.append(instance)
            is_covered = True
        for field, value in values_of(instance, fields):
            if type(value) not in _SCALARS:
                self.visit((value,), f"{kind.__name__}.{field.name}", is_covered)
        if extras := getattr(instance, "__pydantic_extra__", None):
            self.visit(extras.values(), kind.__name__, is_covered)
        self._entered.remove(id(instance))


def _check_offset(moment: datetime | time, place: str) -> None:
    """JSON has offsets in whole minutes. A zone's offset can have seconds before 1972, and needs a date."""
    if moment.tzinfo is not None and ((offset := moment.utcoffset()) is None or offset % _MINUTE):
        raise InvalidEventError(
            f"{place} has a time whose zone gives no offset in whole minutes, so it would be read as another time. "
            "Convert it to UTC, or to a fixed offset."
        )


def _check_keys(mapping: Mapping[Any, Any], place: str) -> None:
    """JSON's keys are text, so 1 and "1" are one key. A multidict can even have the same key twice."""
    if type(mapping) is dict and len(set(map(type, mapping))) < 2:
        return
    if len({str(getattr(key, "value", key)) for key in mapping}) < len(mapping):
        raise InvalidEventError(
            f'{place} has a mapping with two keys that are the same as text, such as 1 and "1", so one value would be '
            "lost. Give each its own key."
        )
