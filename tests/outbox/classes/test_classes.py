"""@outbox.event, from record() to the handler and the assertions."""

import asyncio
import enum
import json
import subprocess
import sys
import zlib
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from unittest.mock import ANY

import attrs
import msgspec
import psycopg
import pytest
from pydantic import BaseModel

import outbox
from outbox import ConfigurationError, InvalidEventError, Message, OutboxError
from outbox.consumers import Consumer, Event, RetryPolicy
from tests.support.running import ROOT


@outbox.event("orders", type="order.placed", key="order_id")
@dataclass(slots=True)
class Placed:
    order_id: int | None
    total: Decimal


@outbox.event("orders", type="order.paid", key="order_id")
class Paid(BaseModel):
    order_id: int


@outbox.event("orders", type="order.shipped", key=lambda event: f"{event.depot}/{event.order_id}")
class Shipped(msgspec.Struct, rename="camel"):
    order_id: int
    depot: str


@outbox.event("class-pings")
@attrs.define
class Ping:
    after: "Later | None" = None


@dataclass
class Later:
    count: Decimal


@dataclass
class Rushed(Placed):
    fee: int = 0


PLACED = Placed(7, Decimal("1.50"))
EACH = [PLACED, Paid(order_id=7), Shipped(7, "north"), Ping(Later(Decimal(2)))]


def test_each_kind_of_class_reaches_only_its_own_handler_as_it_was_recorded(session, events):
    consumer, seen = Consumer("classes"), []
    consumer.handler(Placed)(lambda event, session: seen.append(event.data))
    consumer.batch(Paid)(lambda batch, session: seen.extend(event.data for event in batch))

    @consumer.external(Shipped)
    @consumer.external(Ping)
    def both(event: Event[Shipped | Ping]):
        seen.append(event.data)

    outbox.record_many(session, EACH)
    outbox.record(session, "orders", {"order_id": 7, "total": "1"}, type="order.other")
    outbox.record(session, "class-pings", {}, type="other")
    assert [(each.topic, each.type, each.key) for each in events.recorded()][:4] == [
        ("orders", "order.placed", "7"),
        ("orders", "order.paid", "7"),
        ("orders", "order.shipped", "north/7"),
        ("class-pings", "class-pings", None),
    ]
    events.deliver(consumer)
    assert sorted(seen, key=repr) == sorted(EACH, key=repr)


def test_the_other_keywords_still_apply(session, events):
    first = outbox.record(session, PLACED, key="own", headers={"a": "b"}, delay=timedelta(hours=1), dedup_key="once")
    assert outbox.record_many(session, [Message(PLACED, dedup_key="once")]) == [first]
    assert events.assert_recorded(Placed, key="own", headers={"a": "b"}).due_at
    outbox.record(session, "orders", Paid(order_id=3))  # as it was written before the class was declared
    events.assert_recorded("orders", type="order.paid", key=3)


def test_arecord_takes_a_class(settings):
    async def record():
        async with await psycopg.AsyncConnection.connect(settings.database_url) as connection:
            ids = [await outbox.arecord(connection, PLACED), *await outbox.arecord_many(connection, [EACH[1]])]
            rows = await connection.execute("SELECT type FROM outbox.events WHERE id = ANY (%s) ORDER BY 1", [ids])
            assert await rows.fetchall() == [("order.paid",), ("order.placed",)]
            await connection.rollback()

    asyncio.run(record())


@pytest.mark.parametrize(
    ("arguments", "options", "error"),
    [
        (("ordres", PLACED), {}, "declared with topic 'orders'"),
        ((PLACED,), {"type": "order.palced"}, "declared with topic 'orders' and type 'order.placed'"),
        ((Placed(None, Decimal(1)),), {}, r"key of this Placed is None.*flush"),
        ((Rushed(1, Decimal(1)),), {}, "does not inherit the declaration of Placed"),
        ((Later(Decimal(1)),), {}, "Later is not an event class"),
        ((Placed,), {}, "an instance of Placed"),
        (("orders",), {}, "data is missing"),
        ((PLACED, {}), {}, "^An instance of Placed is not a legal topic"),
        ((Placed(1, Decimal("NaN")),), {}, "NaN"),
    ],
)
def test_what_would_miss_its_handler_is_refused(session, events, arguments, options, error):
    with pytest.raises(InvalidEventError, match=error):
        outbox.record(session, *arguments, **options)
    events.assert_not_recorded()


def test_record_many_refuses_a_model_in_place_of_a_list(session):
    with pytest.raises(InvalidEventError, match="Expected a list"):
        outbox.record_many(session, Paid(order_id=1))


@pytest.mark.parametrize(
    ("topic", "options", "error"),
    [
        ("a b", {}, "not a legal topic"),
        ("t", {"type": "order.*"}, "one name"),
        ("t", {"type": ""}, "one name"),
        ("t", {"key": "orderid"}, "no attribute 'orderid'.*are order_id"),
        ("t", {"key": 7}, "key must be"),
        ("t", {"codec": json}, "outbox.Codec"),
        ("class-pings", {}, r"nothing would tell it from .*Ping"),
    ],
)
def test_a_wrong_declaration_is_refused_at_import(topic, options, error):
    @dataclass
    class New:
        order_id: int

    with pytest.raises(ConfigurationError, match=f"Cannot declare .*New.*{error}"):
        outbox.event(topic, **options)(New)


def test_the_decorator_must_be_called_once_and_above_dataclass():
    for base in (object, Later):
        with pytest.raises(ConfigurationError, match="above @dataclass"):
            outbox.event("t")(type("Early", (base,), {"__annotations__": {"own": int}}))
    with pytest.raises(ConfigurationError, match="needs a topic"):
        outbox.event(Later)
    with pytest.raises(ConfigurationError, match="declared already"):
        outbox.event("t")(Placed)


def test_a_subclass_can_be_declared_with_enums_and_a_path_to_its_key(session, events):
    Name = enum.Enum("Name", {"TOPIC": "archive", "TYPE": "kept"}, type=str)

    @outbox.event(Name.TOPIC, type=Name.TYPE, key="total.numerator")
    class Archived(Placed):
        pass

    outbox.record(session, Archived(1, 5))
    events.assert_recorded("archive", type="kept", key=5)


def test_a_handler_that_disagrees_with_its_class_is_refused():
    consumer = Consumer("classes")

    def other(event: Event[Paid], session): ...

    for register, error in [
        (consumer.handler(Placed), r"declares Event\[Paid\], and would be given Event\[Placed\]"),
        (consumer.handler(Paid, type="x"), "Leave out type="),
        (consumer.handler(Paid, decode=bytes), "and decode="),
        (consumer.handler(Later), "not an event class"),
    ]:
        with pytest.raises(ConfigurationError, match=error):
            register(other)


def test_only_a_handler_that_declares_none_takes_a_tombstone(session, events):
    strict, lenient, seen = Consumer("strict"), Consumer("lenient"), []
    strict.external(Placed)(seen.append)

    @lenient.external(Placed)
    def handle(event: Event[Placed | None]):
        seen.append(event.data)

    outbox.record(session, "orders", None, type="order.placed", key=7)
    assert len(events.deliver(strict, lenient, raises=False).dead) == 1
    assert seen == [None]


def test_the_assertions_take_a_class_or_an_instance(session, events):
    outbox.record_many(session, [*EACH, Placed(8, Decimal(2))])
    assert [event.data for event in events.recorded(Placed)] == [PLACED, Placed(8, Decimal(2))]
    assert events.assert_recorded(PLACED).data == PLACED
    assert events.assert_recorded(Placed(8, ANY)).key == "8"
    assert events.assert_recorded(Shipped, data={"orderId": 7, "depot": ANY}).data == Shipped(7, "north")
    events.assert_not_recorded(Paid(order_id=8))
    with pytest.raises(AssertionError, match=r"data\['total'\] is '1.50', not '9'"):
        events.assert_recorded(Placed(7, Decimal(9)))
    with pytest.raises(OutboxError, match="Rushed does not inherit"):
        events.assert_not_recorded(Rushed)


class Zipped(outbox.Codec):
    content_type = "application/zlib"
    failures = ()

    def encode(self, data):
        return zlib.compress(f"{data.celsius:.1f}".encode())

    def decode(self, payload, kind, headers):
        if self.failures:
            raise self.failures.pop()
        return kind(float(zlib.decompress(payload)))


def test_a_codec_of_ones_own_is_checked_and_used_on_both_sides(session, events):
    @outbox.event("readings", codec=(codec := Zipped()))
    @dataclass
    class Reading:
        celsius: float

    by_class, by_topic, seen = Consumer("by-class"), Consumer("by-topic"), []
    by_class.external(Reading, retry=RetryPolicy(attempts=2))(seen.append)

    @by_topic.external("readings")
    def handle(event: Event[Reading]):
        seen.append(event)

    with pytest.raises(InvalidEventError, match=r"would not read Reading\.celsius"):
        outbox.record(session, Reading(1.25))
    with pytest.raises(InvalidEventError, match="Zipped cannot write this Reading") as refusal:
        outbox.record(session, Reading("private"))
    assert "private" not in str(refusal.value)
    outbox.record(session, Reading(1.5))
    events.assert_recorded(Reading(1.5), content_type="application/zlib")
    codec.failures = [OSError()]
    events.deliver(by_class)
    events.deliver(by_topic)
    assert [(event.data, event.attempt) for event in seen] == [(Reading(1.5), 2), (Reading(1.5), 1)]
    codec.failures = [ValueError()]
    outbox.record(session, "readings", b"other")
    assert len(events.deliver(by_class, raises=False).dead) == 1


def test_mypy_accepts_correct_handlers_and_catches_wrong_ones():
    command = [sys.executable, "-m", "mypy", "--strict", "tests/outbox/classes/typed.py"]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert checked.returncode == 0, checked.stdout + checked.stderr
