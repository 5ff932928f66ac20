"""Each value reaches the table unchanged, or is refused. NaN never becomes null."""

import json
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, computed_field

import outbox
from outbox import InvalidEventError, Message, payload


@dataclass
class Plain:
    value: Any


class Struct(msgspec.Struct):
    value: Any


class Model(BaseModel):
    value: Any


class Readings(BaseModel):
    stream: Iterable[float]


class Line(BaseModel):
    unit_price: Decimal = Field(alias="unitPrice")

    @computed_field
    def double(self) -> Decimal:
        return self.unit_price * 2


class NumpyLikeFloat(float):
    pass


KEPT = [
    (1e308, b"1e308"),
    (-0.0, b"-0.0"),
    (2**63 + 1, b"9223372036854775809"),
    ([10**30, None], b"[1000000000000000000000000000000,null]"),
    ([Decimal("0.10"), None], b'["0.10",null]'),
    ({"b": {"c": None}, "a": [[], {}, [None]]}, b'{"b":{"c":null},"a":[[],{},[null]]}'),
    ([], b"[]"),
    ("", b'""'),
    (False, b"false"),
    ("\0é😀", '"\\u0000é😀"'.encode()),
    (["NaN", "Infinity", "null"], b'["NaN","Infinity","null"]'),
    (UUID(int=1), b'"00000000-0000-0000-0000-000000000001"'),
    (datetime(2030, 1, 2, tzinfo=UTC), b'"2030-01-02T00:00:00Z"'),
    (Plain(Struct(Model(value=None))), b'{"value":{"value":{"value":null}}}'),
    (Line(unitPrice="0.10"), b'{"unitPrice":"0.10","double":"0.20"}'),
    (bytearray(b"\0\xff"), b"\0\xff"),
    (memoryview(b"NaN"), b"NaN"),
    (None, None),
]


def test_awkward_values_are_stored_byte_for_byte(settings, queued):
    with psycopg.connect(settings.database_url) as connection:
        outbox.record_many(connection, [Message("orders", data) for data, _ in KEPT])
    assert queued("payload") == [stored for _, stored in KEPT]


def test_data_is_captured_at_the_call_and_not_at_the_commit(settings, queued):
    with psycopg.connect(settings.database_url) as connection:
        outbox.record(connection, "orders", data := {"total": 1})
        data["total"] = 2
    assert queued("payload") == [b'{"total":1}']


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()


@given(st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=10))
def test_any_json_value_reads_back_the_same(value):
    assert repr(json.loads(payload.encode([value])[0])) == repr([value])


HOLDERS = {
    "alone": lambda number: number,
    "nested": lambda number: {"a": [(1, {"b": number})]},
    "set": lambda number: frozenset([number]),
    "dataclass": Plain,
    "struct": Struct,
    "model": lambda number: Model(value=number),
    "model in a dataclass": lambda number: Plain([Model(value=Plain(number))]),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_number_that_json_lacks_is_refused_wherever_it_is(holder):
    for number in (float("nan"), float("inf"), float("-inf"), Decimal("NaN"), Decimal("-Infinity")):
        with pytest.raises(InvalidEventError, match="NaN or infinity"):
            payload.encode(HOLDERS[holder](number))


@pytest.mark.parametrize(
    "model",
    [Model(value=NumpyLikeFloat("nan")), Model(value=deque([float("nan")])), Readings(stream=[float("nan")])],
    ids=["float subclass", "deque", "iterator"],
)
def test_nan_is_refused_in_types_that_only_pydantic_encodes(model):
    with pytest.raises(InvalidEventError):
        payload.encode(model)


def test_what_cannot_be_encoded_is_refused():
    loop = []
    loop.append(loop)
    for data in (loop, {(1, 2): 3}, 10**5000, iter([1]), Model, Model(value=object()), Model(value=b"\xff")):
        with pytest.raises(InvalidEventError):
            payload.encode(data)
