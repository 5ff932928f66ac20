"""Whatever shape a message has, it gets a defined result, and the next one is handled."""

import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated

import msgspec
import pydantic
import pytest

from outbox.consumers import Event, PermanentError, dead_letters
from outbox.consumers.messages.decoding import DecodeError, decoder
from outbox.consumers.messages.envelope import Envelope, opened
from tests.consumers.messages import raw
from tests.consumers.rig import message, write
from tests.support.running import running
from tests.support.waiting import wait_until


@dataclass
class AsDataclass:
    total: Decimal


class AsStruct(msgspec.Struct):
    total: Decimal


class AsModel(pydantic.BaseModel):
    total: Decimal


@dataclass
class AroundAModel:
    inner: AsModel


def decode(declared, value, content_type=b"application/json"):
    return decoder(declared)(Envelope("t", 0, 0, None, 0, {"content-type": content_type}, value))


@pytest.mark.parametrize(
    ("declared", "value", "expected"),
    [
        (AsDataclass, b'{"total": "0.10", "added_later": 1}', AsDataclass(Decimal("0.10"))),
        (AsStruct, b'{"total": "0.10"}', AsStruct(Decimal("0.10"))),
        (AsModel, b'{"total": "0.10"}', AsModel(total=Decimal("0.10"))),
        (list[AsModel], b'[{"total": 1}]', [AsModel(total=1)]),
        (Annotated[AsModel | int, "either"], b"3", 3),
        (AroundAModel, b'{"inner": {"total": 1}}', AroundAModel(AsModel(total=1))),
        (AsModel | None, None, None),
        (AsStruct | None, None, None),
        (bytes, b'{"left": "alone"}', b'{"left": "alone"}'),
        (bytes | None, None, None),
        (
            object,
            b"[9223372036854775809, 1e308, 123456789012345678901234567890]",
            [2**63 + 1, 1e308, 123456789012345678901234567890],
        ),
        (object, None, None),
    ],
)
def test_a_payload_is_decoded_to_the_declared_type(declared, value, expected):
    assert decode(declared, value) == expected


@pytest.mark.parametrize("declared", [AsDataclass, AsStruct, AsModel, AroundAModel])
@pytest.mark.parametrize("value", [b"", b"{}", b"\xff", b'{"total": []}', b"[" * 100_000, None], ids=range(6))
def test_a_payload_of_another_shape_is_a_permanent_error(declared, value):
    with pytest.raises(DecodeError):
        decode(declared, value)


def test_an_undecodable_event_is_dead_after_one_attempt(rig):
    consumer = rig.consumer()

    @consumer.handler(rig.topic)
    def handle(event: Event[AsDataclass], session):
        write(session, event.data.total)

    rig.send_raw(message({"sum": 1}, "a"), message({"total": "2.50"}, "b"))
    with running(consumer):
        (letter,) = rig.wait_for_letters(1)
        assert rig.wait_for_effects(1) == ["2.50"]
    assert (letter.attempts, letter.error_class) == (1, "DecodeError")
    assert "total" in letter.error


NOISE = bytes(range(256))
SHAPES = [
    {"value": b"1"},
    {"value": b"1"},
    {"value": None, "key": b""},
    {"value": NOISE, "key": NOISE * 400, "headers": {"content-type": "application/avro"}},
    {"value": b"1", "headers": [("ce_id", None), ("ce_type", None), ("ce_time", None), ("x", None), ("x", b"\xff")]},
    {"value": b"1", "headers": {"ce_id": NOISE * 100, "ce_source": NOISE * 100, "ce_type": NOISE * 100}},
    {"value": b"1", "headers": {"ce_id": "#é\0", "ce_time": "yesterday", "ce_deadline": "soon"}},
    {"value": b"1", "headers": {"ce_time": "0001-01-01T00:00:00+23:00", "ce_deadline": "9999-12-31T23:59:59-23:00"}},
    {"value": b"1", "headers": {"ce_deadline": "9999-12-31T23:59:59Z", "": ""}, "timestamp": 1_000_000_000_001},
    {"value": b"1", "headers": {"id": "from debezium"}},
]


def test_messages_of_any_shape_are_handled_and_can_be_parked_and_replayed(rig):
    consumer, seen, broken = rig.consumer(), {}, True

    class Unprintable(PermanentError):
        def __str__(self):
            raise RuntimeError

    @consumer.handler(rig.topic)
    def handle(event, session):
        seen.setdefault(event.offset, []).append({name: getattr(event, name) for name in event.__slots__})
        if broken:
            raise Unprintable() if event.offset % 2 else PermanentError("\0\ud800%s {schema}" * 1_000_000)

    rig.send_raw(*SHAPES, SHAPES[-1])
    with running(consumer):
        rig.wait_for_offset(len(SHAPES) + 1)
        letters = rig.letters()
        assert len(letters) == len(SHAPES)
        broken = False
        assert dead_letters.replay(ids=[letter.id for letter in letters]).changed == len(SHAPES)
        wait_until(lambda: consumer.counts.processed == len(SHAPES))
    assert all(first == again for first, again in seen.values())
    assert [seen[offset][0]["data"] for offset in range(4)] == [1, 1, None, NOISE]
    assert seen[8][0]["time"] == datetime(2001, 9, 9, 1, 46, 40, 1000, UTC)
    assert (seen[0][0]["type"], seen[0][0]["key"], seen[9][0]["id"]) == (rig.topic, None, "from debezium")


def test_a_header_name_that_is_not_text_makes_a_dead_letter(rig):
    consumer = rig.consumer()
    consumer.handler(rig.topic, type="t")(lambda event, session: write(session, event.data))
    raw.produce(rig.settings.bootstrap_servers, rig.topic, b"1", [(b"ce_type", b"t"), (b"\xff\xfe", b"x")])
    rig.send("next", type="t")
    with running(consumer):
        (letter,) = rig.wait_for_letters(1)
        assert rig.wait_for_effects(1) == ["next"]
    assert "header" in letter.error


def test_such_a_header_does_not_crash_a_process_that_has_warmed_up(rig):
    rig.send(*["good"] * 200)
    raw.produce(rig.settings.bootstrap_servers, rig.topic, b"1", [(b"\xff", b"x")])
    readable = []
    for each in rig.topics.read(rig.topic):
        sys._clear_type_cache()  # a miss in this cache clears an error that nothing has noticed
        readable.append(opened(each).headers is not None)
    assert readable == [True] * 200 + [False]
