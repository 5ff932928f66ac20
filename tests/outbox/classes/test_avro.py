"""What is recorded as Avro is what the handler reads, or it is refused."""

import enum
from dataclasses import dataclass, make_dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID, uuid4

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, computed_field

import outbox
from outbox import ConfigurationError, InvalidEventError
from outbox.classes import declarations
from outbox.schema_registry import Registry
from tests.outbox.classes.formats import AT, INSTANT, MONEY, avro_record


class Size(enum.Enum):
    SMALL = "S"
    LARGE = "L"


@dataclass
class Node:
    child: "Node | None"


class Card(msgspec.Struct, tag=True):
    number: str


class Cash(msgspec.Struct, tag=True):
    number: str


def logical(name, kind="long"):
    return {"type": kind, "logicalType": name}


def trip(kind, schema):
    """A function from an instance to what its handler reads."""
    registry = Registry("mock://")
    outbox.event("t", type="t.1", codec=registry.avro(schema))(kind)
    registry.prepare()
    declared = declarations[kind]
    return lambda instance: declared.codec.decode(declared.encode(instance)[0], kind, {})


def value_trip(annotation, avro_type):
    kind = make_dataclass("Order", [("value", annotation)])
    read = trip(kind, avro_record(value=avro_type))
    return lambda value: read(kind(value)).value


@pytest.mark.parametrize(
    ("annotation", "avro_type", "value"),
    [
        (int, "int", -(2**31)),
        (float, "float", 0.5),
        (float, "double", 3),
        (Decimal, "string", Decimal("1.500")),
        (Decimal, MONEY, Decimal("-1.500")),
        (bytes, "bytes", b"\xfb\xff\0"),
        (UUID, logical("uuid", "string"), uuid4()),
        (date, logical("date", "int"), date(1, 1, 1)),
        (time, logical("time-millis", "int"), time(23, 59, 59, 999_000)),
        (datetime, INSTANT, AT.astimezone(timezone(timedelta(hours=9)))),
        (datetime, logical("local-timestamp-micros"), AT.replace(tzinfo=None)),
        (timedelta, "string", timedelta(days=1)),
        (Size, {"type": "enum", "name": "Size", "symbols": ["S", "L"]}, Size.LARGE),
        (dict[int, list[bool]], {"type": "map", "values": {"type": "array", "items": "boolean"}}, {1: [True]}),
        (float | None, ["null", "float", "double"], 0.1),
        (int | float, ["double", "long"], 2**60 + 1),
        (str | None, ["null", MONEY, "string"], "1.5"),
        (Node, avro_record("Node", child=["null", "Node"]), Node(Node(None))),
        (
            Card | Cash,
            [
                avro_record(it, type={"type": "enum", "name": f"{it}T", "symbols": [it]}, number="string")
                for it in ("Card", "Cash")
            ],
            Cash("1"),
        ),
    ],
)
def test_a_value_that_the_type_holds_survives(annotation, avro_type, value):
    assert value_trip(annotation, avro_type)(value) == value


@pytest.mark.parametrize(
    ("annotation", "avro_type", "value", "error"),
    [
        (int, "int", 2**31, "expects int, of 32 bits"),
        (int, "long", True, "expects long"),
        (int | None, "long", None, "expects long"),
        (int, "double", 3, "cannot read what its Avro schema makes"),
        (float, "float", 0.1, r"would not read Order\.value.*round the value"),
        (Decimal, MONEY, Decimal("1.505"), r"would not read Order\.value"),
        (Decimal, MONEY, Decimal(10**9), "within its precision"),
        (str, MONEY, "1.5", r"would not read Order\.value"),
        (datetime, logical("timestamp-millis"), AT, r"would not read Order\.value"),
        (datetime, INSTANT, AT.replace(tzinfo=None), "with a time zone"),
        (datetime, logical("local-timestamp-micros"), AT, "with no time zone"),
        (time, logical("time-micros"), time(1, tzinfo=UTC), "expects time-micros"),
        (bytes, {"type": "fixed", "name": "F", "size": 2}, b"abc", "bytes of its size"),
        (Size, {"type": "enum", "name": "Size", "symbols": ["S"]}, Size.LARGE, "one of S"),
        (Card, ["null", avro_record("Card", number="long")], Card("1"), r"Order\.value\.number does not fit"),
        (dict[str, int], avro_record("Some", a="long"), {"a": 1, "b": 2}, r"would not read Order\.value"),
        (dict[str, int], avro_record("Some", a="long"), {}, r"Order\.value\.a .* expects a value"),
    ],
)
def test_a_value_that_would_change_is_refused(annotation, avro_type, value, error):
    with pytest.raises(InvalidEventError, match=error):
        value_trip(annotation, avro_type)(value)


def test_every_decimal_and_instant_within_its_type_survives():
    wide = {"logicalType": "decimal", "precision": 38, "scale": 9}
    kind = make_dataclass("Order", [("free", Decimal), ("fixed", Decimal), ("at", datetime)])
    fixed = wide | {"type": "fixed", "name": "F", "size": 16}
    read = trip(kind, avro_record(free=wide | {"type": "bytes"}, fixed=fixed, at=INSTANT))

    @given(st.integers(1 - 10**38, 10**38 - 1), st.datetimes(timezones=st.just(UTC)))
    def check(digits, at):
        order = kind(Decimal(f"{digits}E-9"), Decimal(f"{digits}E-9"), at)
        assert read(order) == order

    check()


def test_a_models_aliases_and_its_excluded_and_computed_fields_keep_working():
    class Order(BaseModel):
        model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
        order_id: int = Field(serialization_alias="orderId")
        seal: bytes
        secret: str = Field("", exclude=True)

        @computed_field
        def double(self) -> int:
            return 2 * self.order_id

    read = trip(Order, avro_record(orderId="long", seal="bytes"))
    assert read(Order(order_id=1, seal=b"\xfb\xff", secret="s")) == Order(order_id=1, seal=b"\xfb\xff")


def test_a_model_whose_bytes_are_not_base64_is_refused():
    class Order(BaseModel):
        seal: bytes

    with pytest.raises(ConfigurationError, match="ser_json_bytes"):
        trip(Order, avro_record(seal="bytes"))


def test_an_omitted_default_that_the_schema_disagrees_with_is_refused():
    class Order(msgspec.Struct, omit_defaults=True):
        count: int = 1

    with pytest.raises(InvalidEventError, match=r"Order\.count"):
        trip(Order, avro_record(count=("long", 0)))(Order())
