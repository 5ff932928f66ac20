"""Turn plain JSON into the values that fastavro writes for a schema.

fastavro alone would cut a time to its milliseconds, take a naive one as local, and let an `int` overflow. So a
converter raises `Mismatch` for a value of another type, and adds a doubt for one that may not be read back as the same
JSON. Only an event with doubts need be decoded again.
"""

from base64 import b64decode
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Context, Decimal
from functools import partial
from typing import Any
from uuid import UUID

import msgspec

Doubts = list[object]
Converter = Callable[[Any, Doubts], Any]
# From JSON's text to what fastavro is given, and what it will read.
Parser = Callable[[str], tuple[object, object]]

_EPOCH = datetime.fromtimestamp(0, UTC)
_UNITS = {"millis": timedelta(milliseconds=1), "micros": timedelta(microseconds=1)}
_PLAIN = {"null": type(None), "boolean": bool, "string": str}
_BITS = {"int": 32, "long": 64}


class Mismatch(Exception):
    def __init__(self, expected: str) -> None:
        self.expected, self.path = expected, ""


def converter(schema: Any, named: dict[str, Any]) -> Converter:
    """`schema` and `named` are from `fastavro.parse_schema`."""
    return _Compiler(named).compile(schema)


class _Compiler:
    def __init__(self, named: dict[str, Any]) -> None:
        self._named = named
        self._records: dict[str, Converter] = {}

    def compile(self, schema: Any) -> Converter:
        if isinstance(schema, list):
            return partial(_union, [(_branch_name(each), self.compile(each)) for each in schema])
        if isinstance(schema, str):
            return self.compile(self._named.get(schema, {"type": schema}))
        kind = schema["type"]
        if parser := _parser(schema):
            return partial(_text, schema.get("logicalType", kind), parser)
        if kind in ("record", "error"):
            return self._record(schema)
        if kind == "array":
            return partial(_array, self.compile(schema["items"]))
        if kind == "map":
            return partial(_map, self.compile(schema["values"]))
        if kind == "enum":
            return partial(_symbol, schema["symbols"])
        if kind in _BITS:
            return partial(_integer, kind, 1 << (_BITS[kind] - 1))
        return partial(_plain, kind, _PLAIN[kind]) if kind in _PLAIN else partial(_number, kind)

    def _record(self, schema: dict[str, Any]) -> Converter:
        if (name := schema["name"]) not in self._records:
            fields: list[tuple[str, Converter, bool]] = []
            self._records[name] = partial(_record, fields)  # first, because the record may hold itself
            fields += [(each["name"], self.compile(each["type"]), "default" in each) for each in schema["fields"]]
        return self._records[name]


def _branch_name(schema: Any) -> str:
    return schema if isinstance(schema, str) else str(schema.get("name", schema["type"]))


def _record(fields: list[tuple[str, Converter, bool]], value: Any, doubts: Doubts) -> Any:
    if type(value) is not dict:
        raise Mismatch("a record")
    record = {}
    for name, convert, has_default in fields:
        try:
            if name in value:
                record[name] = convert(value[name], doubts)
            elif not has_default:
                raise Mismatch("a value")
        except Mismatch as mismatch:
            mismatch.path = f".{name}{mismatch.path}"
            raise
    if not len(record) == len(value) == len(fields):  # a member is dropped, or takes the schema's default
        doubts.append(value)
    return record


def _union(branches: list[tuple[str, Converter]], value: Any, doubts: Doubts) -> Any:
    """The branch with the fewest doubts. A pair of its name and the value keeps fastavro from choosing another."""
    fitting, mismatches = [], []
    for name, convert in branches:
        if name == "null" and value is not None:
            continue
        own: Doubts = []
        try:
            converted = name, convert(value, own)
        except Mismatch as mismatch:
            mismatches.append(mismatch)
            continue
        if not own:
            return converted
        fitting.append((own, converted))
    if not fitting:
        raise mismatches[0] if len(mismatches) == 1 else Mismatch(" or ".join(name for name, _ in branches))
    own, converted = min(fitting, key=lambda each: len(each[0]))
    doubts += own
    return converted


def _array(convert: Converter, value: Any, doubts: Doubts) -> Any:
    if type(value) is not list:
        raise Mismatch("an array")
    return [convert(each, doubts) for each in value]


def _map(convert: Converter, value: Any, doubts: Doubts) -> Any:
    if type(value) is not dict:
        raise Mismatch("a map")
    return {key: convert(each, doubts) for key, each in value.items()}


def _plain(name: str, kind: type, value: Any, doubts: Doubts) -> Any:
    if type(value) is not kind:
        raise Mismatch(name)
    return value


def _symbol(symbols: list[str], value: Any, doubts: Doubts) -> Any:
    if value not in symbols:
        raise Mismatch(f"one of {', '.join(symbols)}")
    return value


def _integer(name: str, limit: int, value: Any, doubts: Doubts) -> Any:
    if type(value) is not int or not -limit <= value < limit:
        raise Mismatch(f"{name}, of {limit.bit_length()} bits")
    return value


def _number(name: str, value: Any, doubts: Doubts) -> Any:
    if type(value) not in (int, float):
        raise Mismatch(name)
    if name == "float" or type(value) is int:
        doubts.append(value)
    return value


def _text(name: str, parse: Parser, value: Any, doubts: Doubts) -> Any:
    """A type that JSON writes as a string."""
    if type(value) is not str:
        raise Mismatch(name)
    try:
        written, read = parse(value)
    except (ValueError, ArithmeticError, TypeError, msgspec.DecodeError):
        raise Mismatch(_EXPECTED.get(name.partition("-")[0], name)) from None
    if msgspec.to_builtins(read) != value:
        doubts.append(value)
    return written


_EXPECTED = {
    "timestamp": "a datetime with a time zone",
    "local": "a datetime with no time zone",
    "decimal": "a Decimal within its precision",
    "fixed": "bytes of its size",
}


def _parser(schema: dict[str, Any]) -> Parser | None:
    """Other logical types, such as timestamp-nanos, are read and written as the types under them."""
    kind, logical = schema["type"], schema.get("logicalType", "")
    family, _, unit = logical.rpartition("-")
    if kind in ("bytes", "fixed"):
        if logical == "decimal":
            return partial(_decimal, Context(prec=schema["precision"]), schema.get("scale", 0), schema.get("size"))
        return partial(_bytes, schema.get("size"))
    if kind == "long" and unit in _UNITS and family in ("timestamp", "local-timestamp"):
        return partial(_timestamp, _EPOCH if family == "timestamp" else _EPOCH.replace(tzinfo=None), _UNITS[unit])
    if (kind, logical) in (("int", "time-millis"), ("long", "time-micros")):
        return partial(_time, _UNITS[unit])
    return {("int", "date"): _date, ("string", "uuid"): _uuid}.get((kind, logical))


def _bytes(size: int | None, text: str) -> tuple[object, object]:
    raw = b64decode(text, altchars=b"-_" if "-" in text or "_" in text else None)  # Pydantic's alphabet, or msgspec's
    if size not in (None, len(raw)):
        raise ValueError
    return raw, raw


def _decimal(context: Context, scale: int, size: int | None, text: str) -> tuple[object, object]:
    number = context.plus(Decimal(text).quantize(Decimal(1).scaleb(-scale), context=context))
    unscaled = int(number.scaleb(scale, context))
    return unscaled.to_bytes(size or unscaled.bit_length() // 8 + 1, signed=True), number


def _timestamp(epoch: datetime, unit: timedelta, text: str) -> tuple[object, object]:
    count = (msgspec.convert(text, datetime) - epoch) // unit  # a TypeError if only one of the two has a zone
    return count, epoch + count * unit


def _time(unit: timedelta, text: str) -> tuple[object, object]:
    midnight = _EPOCH.replace(tzinfo=None)
    count = (datetime.combine(midnight, msgspec.convert(text, time)) - midnight) // unit
    return count, (midnight + count * unit).time()


def _date(text: str) -> tuple[object, object]:
    day = msgspec.convert(text, date)
    return (day - _EPOCH.date()).days, day


def _uuid(text: str) -> tuple[object, object]:
    return str(given := UUID(text)), given
