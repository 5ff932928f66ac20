"""The registry's codecs, through confluent-kafka's real client and a stand-in for the server."""

import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field, make_dataclass
from decimal import Decimal

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext
from msgspec import json

import outbox
from outbox import ConfigurationError, InvalidEventError
from outbox.consumers import Consumer, RetryPolicy
from outbox.schema_registry import Registry, RegistryUnavailableError
from tests.outbox.classes.formats import AT, FORMATS, avro_record, declared_order
from tests.support.registry import stand_in
from tests.support.waiting import wait_until

each_format = pytest.mark.parametrize("form", FORMATS)
CONTEXT = SerializationContext("orders", MessageField.VALUE)
ONCE = RetryPolicy(attempts=1)


@pytest.fixture
def server():
    with stand_in() as server:
        yield server


@pytest.fixture
def registry(server):
    return Registry(server.url)


def listening(source, **options):
    consumer, seen = Consumer("registry"), []
    consumer.external(source, **options)(seen.append)
    return consumer, seen


@each_format
def test_record_asks_the_registry_nothing_and_any_confluent_reader_reads_it(form, server, registry, session, events):
    kind, order = declared_order(registry, form)
    assert server.requests == 0
    registry.prepare()
    asked = server.requests
    outbox.record(session, order(7))
    assert server.requests == asked

    raw, client = events.assert_recorded(key=7).data, SchemaRegistryClient({"url": server.url})
    if form == "protobuf":
        assert ProtobufDeserializer(kind)(raw, CONTEXT) == order(7)
    elif form == "avro":
        assert AvroDeserializer(client)(raw, CONTEXT) == {"order_id": 7, "total": Decimal("1.50"), "at": AT}
    else:
        assert JSONDeserializer(None, None, client)(raw, CONTEXT)["total"] == "1.50"
    subject = "orders-order.placed" if form == "json_schema" else "orders-shop.Order"
    assert server.subjects[subject] == [server.schemas[int.from_bytes(raw[1:5]) - 1]]

    events.assert_recorded(order(7))
    consumer, seen = listening(kind)
    events.deliver(consumer)
    assert [event.data for event in seen] == [order(7)]


@each_format
def test_the_clients_own_mock_serves_an_applications_tests(form, session, events):
    _, order = declared_order(registry := Registry("mock://"), form)
    registry.prepare()
    outbox.record(session, order(1))
    events.assert_recorded(order(1))


@each_format
def test_bytes_of_another_format_are_a_dead_letter_at_once(form, registry, session, events):
    kind, order = declared_order(registry, form)
    registry.prepare()
    outbox.record(session, order(1))
    raw = events.assert_recorded().data
    events.clear()
    for wrong in (b"", b'{"order_id": 1}', raw[:-2], None):
        outbox.record(session, "orders", wrong, type="order.placed")
    report = events.deliver(listening(kind)[0], raises=False)
    assert [type(error).__name__ for error in report.errors] == ["DecodeError"] * 4
    assert len(report.dead) == 4


def test_record_refuses_a_class_that_was_not_prepared(server, registry, session):
    first, _ = declared_order(registry, "avro", "first", type=None)
    _, order = declared_order(registry, "avro")
    registry.prepare(first)
    with pytest.raises(ConfigurationError, match=r"registry\.prepare\(\)"):
        outbox.record(session, order(1))
    assert (list(server.subjects), server.requests) == (["first-value"], 1)
    with pytest.raises(ConfigurationError, match="int is not declared"):
        registry.prepare(int)


def test_a_refused_schema_stops_only_its_own_class(server, registry, session):
    (_, refused), (_, accepted) = declared_order(registry, "avro", "a"), declared_order(registry, "avro", "b")
    server.refused.add("a-shop.Order")
    for call in (registry.prepare, lambda: outbox.record(session, refused(1))):
        with pytest.raises(ConfigurationError, match=r"'a-shop\.Order'.*incompatible"):
            call()
    outbox.record(session, accepted(1))


@each_format
def test_without_register_a_schema_is_only_looked_up(form, server, registry, session):
    _, order = declared_order(looking := Registry(server.url, register=False), form)
    with pytest.raises(ConfigurationError, match="Register it first"):
        looking.prepare()
    assert not server.schemas
    declared_order(registry, form)
    registry.prepare()
    looking.prepare()
    outbox.record(session, order(1))


def test_a_process_that_starts_in_an_outage_records_once_it_is_over(server, registry, session, events):
    _, order = declared_order(registry, "avro")
    server.fault = 503, b""
    for call in (registry.prepare, lambda: outbox.record(session, order(1))):
        with pytest.raises(RegistryUnavailableError, match="HTTP 503"):
            call()

    consumer = Consumer("recording")
    consumer.handler("triggers", retry=ONCE)(lambda event, session: outbox.record(session, order(2)))
    outbox.record(session, "triggers", {})
    assert len(events.deliver(consumer, retries=False, raises=False).waiting) == 1

    def record():
        with suppress(RegistryUnavailableError):
            return outbox.record(session, order(1))

    server.fault = None
    wait_until(record)
    events.deliver(consumer)
    assert [event.key for event in events.recorded("orders")] == ["1", "2"]


@pytest.mark.parametrize(
    "fault",
    [
        *("disconnect", "hang"),
        *((500, {"error_code": 50001}), (401, {"error_code": 40101}), (404, b"<html>"), (200, b"<html>")),
    ],
    ids=str,
)
def test_an_outage_uses_no_attempts_and_keeps_the_order(fault, server, session, events):
    registry = Registry(server.url, properties={"timeout": 0.6} if fault == "hang" else {})
    kind, order = declared_order(registry, "avro")
    registry.prepare()
    outbox.record_many(session, [outbox.Message(order(number), key="one") for number in (1, 2)])
    consumer, seen = listening(kind, retry=ONCE, timeout=0.5 if fault == "hang" else 60)
    server.fault = fault
    report = events.deliver(consumer, retries=False, raises=False)
    assert (len(report.waiting), report.dead, seen) == (2, [], [])
    server.fault = None
    events.deliver(consumer)
    assert [(event.data.order_id, event.attempt) for event in seen] == [(1, 1), (2, 1)]


def test_a_decode_function_gets_the_same_allowance_and_an_unknown_id_does_not(server, registry, session, events):
    _, order = declared_order(registry, "avro")
    registry.prepare()
    read = AvroDeserializer(SchemaRegistryClient({"url": server.url, "max.retries": 0}))
    consumer, seen = listening("orders", retry=ONCE, decode=lambda raw, context: read(raw, context))
    outbox.record(session, order(1))
    server.fault = "disconnect"
    assert len(events.deliver(consumer, retries=False, raises=False).waiting) == 1
    server.fault = None
    outbox.record(session, "orders", b"\0\0\0\0\x63\x02")
    assert (len(events.deliver(consumer, raises=False).dead), len(seen)) == (1, 1)


def test_avro_written_with_an_earlier_schema_is_read_with_ours(server, registry, session, events):
    schema = avro_record(order_id="long", note=("string", "none"))
    kind = make_dataclass("Order", [("order_id", int), ("note", str)])
    outbox.event("orders", codec=registry.avro(schema))(kind)
    earlier = json.encode(avro_record(gone="string", order_id="int")).decode()
    write = AvroSerializer(SchemaRegistryClient({"url": server.url}), earlier)
    outbox.record(session, "orders", write({"gone": "x", "order_id": 7}, CONTEXT))
    events.assert_recorded(kind(7, "none"))


def test_json_that_breaks_its_schema_is_refused_without_its_values(registry, session):
    @dataclass
    class Note:
        text: str
        total: Decimal = Decimal(0)
        tags: list[int] = field(default_factory=list)

    own = outbox.event("own", codec=registry.json_schema())(type("Own", (Note,), {}))
    given = {"properties": {"text": {"maxLength": 3}}}
    short = outbox.event("given", codec=registry.json_schema(given))(type("Short", (Note,), {}))
    registry.prepare()
    outbox.record_many(session, [own("private"), short("abc")])
    for wrong, error in [
        (short("private"), r"Short\.text.*maxLength"),
        (own("", tags=["private"]), r"Own\.tags\[0\].*type"),
        (own("", total=5), r"Own\.total"),
    ]:
        with pytest.raises(InvalidEventError, match=error) as refusal:
            outbox.record(session, wrong)
        assert "private" not in str(refusal.value)


@pytest.mark.parametrize(
    ("codec", "error"),
    [
        (lambda it: it.avro("order.avsc"), "a dict, its text, or its file's Path"),
        (lambda it: it.avro(avro_record(a="lnog")), "Avro schema is wrong.*lnog"),
        (lambda it: it.avro({"type": "string"}), "must be a record"),
        (lambda it: it.avro(avro_record(other="long")), "has no field 'a'"),
        (lambda it: it.json_schema({"type": 7}), "JSON Schema of Wrong is wrong"),
        (lambda it: it.json_schema({"properties": {"a": {"$ref": "other.json"}}}), "another document"),
        (lambda it: it.protobuf(), "protoc"),
    ],
)
def test_a_wrong_schema_is_refused_before_it_is_registered(codec, error, server, registry):
    def start():
        outbox.event("t", codec=codec(registry))(make_dataclass("Wrong", [("a", int)]))
        registry.prepare()

    with pytest.raises(ConfigurationError, match=error):
        start()
    assert server.requests == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_has_a_connection_of_its_own(registry):
    parents = registry.clients.lasting()
    if not (child := os.fork()):
        os._exit(registry.clients.lasting() is parents)
    assert os.waitpid(child, 0)[1] == 0


def test_no_format_is_imported_until_a_codec_needs_it():
    program = """
import sys, outbox, outbox.consumers, outbox.schema_registry
outbox.record, outbox.event
registry = outbox.schema_registry.Registry("mock://")
assert not {"fastavro", "httpx", "jsonschema", "google.protobuf", "confluent_kafka.schema_registry"} & set(sys.modules)
sys.modules["fastavro"] = None
registry.avro({})"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert "pip install 'sqlalchemy-outbox-relay[avro]'" in ended.stderr.splitlines()[-1]
