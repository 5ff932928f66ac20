"""Messages from Debezium, CloudEvents producers and plain ones, and ours for their consumers."""

import json
import re
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime

import psycopg
import pytest
from cloudevents.core.bindings.kafka import to_binary, to_structured
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent

from outbox.console.sandbox.postgres import LocalPostgres
from outbox.consumers import Event, PermanentError, dead_letters
from outbox.consumers.messages.envelope import Envelope
from outbox.relay import Relay
from tests.consumers.rig import QUICK, write
from tests.relay.ledger import changed
from tests.support import debezium
from tests.support.running import ROOT, running
from tests.support.waiting import wait_until

JSON_CONVERTER = "org.apache.kafka.connect.json.JsonConverter"
CONVERTERS = [
    {},
    {"key.converter": JSON_CONVERTER, "value.converter": JSON_CONVERTER},
    {
        "key.converter": JSON_CONVERTER,
        "value.converter": JSON_CONVERTER,
        "key.converter.schemas.enable": "false",
        "value.converter.schemas.enable": "false",
    },
    {"value.converter": JSON_CONVERTER, "transforms.outbox.table.expand.json.payload": "true"},
]


@dataclass
class Placed:
    total: int


def as_kafka(message):
    return {"key": message.key, "value": message.value, "headers": dict(message.headers)}


@pytest.mark.long
def test_real_messages_of_debezium_are_handled_once_under_each_converter(rig):
    consumer, ids = rig.consumer(), [str(uuid.uuid4()) for _ in CONVERTERS]

    @consumer.handler(rig.topic, type="order.placed")
    def handle(event: Event[Placed], session):
        write(session, f"{event.id} {event.key} {event.data.total}")

    typed = {"transforms.outbox.table.fields.additional.placement": "type:header:eventType"}
    with (
        LocalPostgres({"wal_level": "logical"}) as postgres,
        debezium.Debezium(rig.settings.bootstrap_servers) as worker,
    ):
        for number, (event_id, converter) in enumerate(zip(ids, CONVERTERS, strict=True)):
            debezium.prepare(url := postgres.create_database())
            with psycopg.connect(url) as connection:
                row = (event_id, rig.topic, "42", "order.placed", json.dumps({"total": number}))
                connection.execute(f"INSERT INTO {debezium.TABLE} VALUES (%s, %s, %s, %s, %s)", row)
            with worker.connector(url, typed | converter):
                wait_until(lambda count=number + 1: len(rig.topics.read(rig.topic)) == count)
    messages = rig.topics.read(rig.topic)
    assert len({re.sub(rb"\d", b"", each.value()) for each in messages}) == len(CONVERTERS)  # each wraps differently
    rig.send_raw(*({"key": each.key(), "value": each.value(), "headers": each.headers()} for each in messages))
    with running(consumer):
        rig.wait_for_offset(2 * len(ids))
    assert sorted(rig.effects()) == sorted(f"{event_id} 42 {number}" for number, event_id in enumerate(ids))


def test_a_cloudevent_is_one_event_in_either_mode_also_after_being_parked(rig):
    consumer, seen, time = rig.consumer(), [], datetime(2027, 1, 2, 3, 4, 5, tzinfo=UTC)

    @consumer.handler(rig.topic, type="com.example.placed", retry=QUICK)
    def handle(event, session):
        assert event.attempt == 2
        seen.append((event.id, event.time, event.data, event.headers["ce_tenant"]))

    contents = [({"total": 2**63 + 1}, "application/json"), (b"\xff\x00", "application/octet-stream"), (None, None)]
    for number, (data, content_type) in enumerate(contents):
        attributes = {"id": str(number), "source": "/other", "type": "com.example.placed", "time": time}
        extras = {"specversion": "1.0", "tenant": "acme", "partitionkey": "k"}
        event = CloudEvent(attributes | extras | ({"datacontenttype": content_type} if data else {}), data)
        rig.send_raw(as_kafka(to_structured(event, JSONFormat())), as_kafka(to_binary(event, JSONFormat())))
    with running(consumer):
        rig.wait_for_offset(6)
        wait_until(lambda: not rig.count("parked"))
    assert seen == [(str(number), time, data, "acme") for number, (data, _) in enumerate(contents)]


@pytest.mark.parametrize(
    "value",
    [None, b"[]", b'{"id": "1"}', b"\xff", b'{"id":"1","source":"s","type":"t","data":' + b"[" * 100_000],
    ids=range(5),
)
def test_a_broken_structured_event_is_a_dead_letter_and_not_unmatched(rig, value):
    consumer = rig.consumer()
    consumer.handler(rig.topic, type="t")(lambda event, session: write(session, event.data))
    rig.send_raw({"value": value, "headers": {"content-type": "application/cloudevents+json; charset=UTF-8"}})
    rig.send("next", type="t")
    with running(consumer):
        [letter] = rig.wait_for_letters(1)
        assert rig.wait_for_effects(1) == ["next"]
    assert ("structured CloudEvent" in letter.error, letter.payload) == (True, value)


@pytest.mark.parametrize("wanted", [True, False])
def test_a_setting_adds_debeziums_id_header(settings, ledger, topics, wanted):
    event_id = ledger.record(topic := topics.create(), "k")
    with running(Relay(changed(settings, debezium_id_header=wanted))):
        ledger.drained()
    assert dict(topics.read(topic)[0].headers()).get("id") == (event_id.encode() if wanted else None)


def test_the_manuals_avro_example_runs(settings, ledger, topics, capsys):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/other-services.md").read_text(), re.DOTALL)
    exec(code.replace("avro-orders", topics.create()), example := {})
    with ledger.connect() as connection:
        example["place"](connection, 7, 4200)
    with running(Relay(settings)), running(example["ledger"]) as consumer:
        wait_until(lambda: consumer.counts.processed)
    assert capsys.readouterr().out == "7 4200\n"


def test_a_decoder_that_fails_is_retried_unless_it_gives_up(rig):
    consumer, calls = rig.consumer(), []

    def decode(raw):
        calls.append(raw)
        if raw == b"bad":
            raise PermanentError("not ours")
        if calls.count(raw) == 1:
            raise ValueError("the registry is down")
        return raw.upper().decode()

    consumer.handler(rig.topic, decode=decode, retry=QUICK)(lambda event, session: write(session, event.data))
    rig.send_raw({"value": b"bad"}, {"value": b"good", "key": "k"}, {"value": None, "key": "k"})
    with running(consumer):
        assert rig.wait_for_effects(2) == ["GOOD", "None"]
        rig.wait_for_letters(1)
    assert [(each.payload, each.attempts) for each in dead_letters.find()] == [(b"bad", 1)]


@pytest.mark.parametrize(("member", "expected"), [({"data": ""}, b""), ({"data": "é"}, "é".encode()), ({}, None)])
def test_a_structured_events_text_is_its_bytes_even_when_empty(member, expected):
    value = json.dumps({"id": "1", "source": "s", "type": "t", "datacontenttype": "text/plain"} | member).encode()
    assert Envelope("t", 0, 0, None, 0, {"content-type": b"application/cloudevents+json"}, value).value == expected
