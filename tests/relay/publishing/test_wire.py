"""What other people's clients and a stock broker make of our messages."""

from datetime import UTC, datetime, timedelta
from functools import partial

import confluent_kafka
import pytest
from cloudevents.core.bindings.kafka import KafkaMessage, from_binary
from cloudevents.core.formats.json import JSONFormat

import outbox
from outbox.errors import ConfigurationError, InvalidEventError
from outbox.relay import Relay
from outbox.relay.publishing.producer import Producer, usual_route
from outbox.relay.tuning import Tuning
from outbox.settings import Settings
from tests.relay.ledger import changed, id_of
from tests.support.running import running
from tests.support.waiting import wait_until


def test_the_cloudevents_sdk_parses_our_messages(settings, ledger, topics):
    topic, deadline = topics.create(), datetime(2099, 1, 2, 3, 4, 5, tzinfo=UTC)
    ledger.sql(f"ALTER DATABASE {settings.database_url.rpartition('/')[2]} SET timezone = 'Asia/Tokyo'")
    options = {"type": "order.placed", "headers": {"tenant": "zoë", "empty": ""}, "deadline": deadline}
    ids = [ledger.record(topic, "ключ", data, **options) for data in ({"total": 42}, b"\xff\x00", None, b"")]
    with running(Relay(settings)):
        ledger.drained()
    messages = topics.read(topic)
    events = [from_binary(KafkaMessage(dict(m.headers()), m.key(), m.value()), JSONFormat()) for m in messages]

    assert [message.value() for message in messages] == [b'{"total":42}', b"\xff\x00", None, b""]
    assert [event.get_data() for event in events[:3]] == [{"total": 42}, b"\xff\x00", None]
    assert [event.get_datacontenttype() for event in events[:3]] == [
        "application/json",
        "application/octet-stream",
        None,
    ]
    assert [event.get_id() for event in events] == ids
    times = [row[0] for row in ledger.sql("SELECT recorded_at FROM outbox.events ORDER BY 1")]
    assert [event.get_time() for event in events] == times
    for event, message in zip(events, messages, strict=True):
        assert (event.get_specversion(), event.get_source(), event.get_type()) == ("1.0", "outbox", "order.placed")
        assert event.get_extension("partitionkey") == "ключ"
        assert datetime.fromisoformat(event.get_extension("deadline")) == deadline
        assert [(name, value or b"") for name, value in message.headers()[-2:]] == [
            ("tenant", "zoë".encode()),
            ("empty", b""),
        ]


def largest_payload(ledger, settings, topic, key, options):
    fits, too_big = 0, settings.max_event_bytes
    with ledger.connect() as connection:
        while too_big - fits > 1:
            size = (fits + too_big) // 2
            try:
                outbox.record(connection, topic, bytes(size), key=key, **options)
                fits = size
            except InvalidEventError:
                too_big = size
        connection.rollback()
    return fits


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"deadline": timedelta(days=1), "type": "t" * 20_000},
        {"deadline": timedelta(days=1), "headers": {f"{n:09000}": "v" * 9000 for n in range(40)}},
        {"deadline": timedelta(days=1), "delay": timedelta(0), "type": "t" * 20_000},
    ],
    ids=["plain", "deadline", "headers", "all-of-ours"],
)
def test_a_stock_broker_accepts_the_largest_event_that_record_does(settings, ledger, topics, options):
    settings = outbox.configure(**changed(settings, debezium_id_header=True, source="s" * 200).model_dump())
    topic, key = topics.create(), "k" * 20_000
    fits = largest_payload(ledger, settings, topic, key, options)
    event_id = ledger.record(topic, key, bytes(fits), **options)
    with running(Relay(settings)):
        wait_until(lambda: ledger.is_sent(event_id) or ledger.held())
    assert [len(message.value()) for message in ledger.check(topics, topic)] == [fits]


def test_the_largest_event_of_a_moved_key_is_accepted_and_names_its_old_places(settings, ledger, topics):
    settings = outbox.configure(**changed(settings, debezium_id_header=True).model_dump())
    keys, counts = (f"{number:020000}" for number in range(1000)), (2, 3, 4, 5)
    key = next(key for key in keys if len({confluent_kafka.murmur2(key.encode(), count) for count in counts}) == 4)
    topic, options = topics.create(2), {"deadline": timedelta(days=1), "delay": timedelta(0), "type": "t" * 20_000}
    with running(Relay(settings, tuning=Tuning(describe_every=0.05))):
        for count in counts:
            if count > 2:
                topics.add_partitions(topic, count)
            stored = partial(ledger.count, "partitionings", f"partitions = {count}")
            wait_until(lambda stored=stored: ledger.record(topic, key) and stored())
            small = ledger.record(topic, key)
            ledger.drained()
        large = ledger.record(topic, key, bytes(largest_payload(ledger, settings, topic, key, options)), **options)
        wait_until(lambda: ledger.is_sent(large) or ledger.held())
    assert ledger.held() == {}
    headers = {id_of(message): dict(message.headers()) for message in topics.read(topic)}
    assert headers[large]["ce_movedfrom"] == headers[small]["ce_movedfrom"]
    assert headers[large]["ce_movedfrom"].count(b",") == 2
    assert headers[small].keys() - headers[large].keys() == {"ce_sequence", "ce_origin"}


@pytest.mark.parametrize("name", ["murmur2_random", "consistent_random", "fnv1a"])
def test_keys_land_where_librdkafkas_partitioner_of_that_name_puts_them(settings, ledger, topics, name):
    ours, theirs = topics.create(7), topics.create(7)
    ledger.fill(ours, 1500, keys=1500)
    with running(Relay(changed(settings, kafka={"partitioner": name}))):
        ledger.drained()
    other = confluent_kafka.Producer({"bootstrap.servers": settings.bootstrap_servers, "partitioner": name})
    for key in ledger.committed[ours]:
        other.produce(theirs, b"", key)
    assert other.flush(30) == 0
    placed = [{message.key(): message.partition() for message in topics.read(topic)} for topic in (ours, theirs)]
    assert placed[0] == placed[1]


@pytest.mark.parametrize(
    "properties", [{}, {"partitioner": "consistent_random"}, {"topic.partitioner": "consistent_random"}]
)
def test_the_empty_key_keeps_to_one_partition_like_any_other(settings, ledger, topics, properties):
    topic = topics.create(7)
    with running(Relay(changed(settings, kafka=properties | {"sticky.partitioning.linger.ms": 0}))):
        for _ in range(12):
            ledger.record(topic, "")
        ledger.drained()
    assert ledger.sql("SELECT count(*), count(DISTINCT kafka_partition) FROM outbox.sent") == [(12, 1)]


def producer(properties):
    settings = Settings(bootstrap_servers=",", kafka=properties)
    return Producer(settings, usual_route(settings))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("acks", 1),
        ("acks", 0),
        ("topic.request.required.acks", "1"),
        ("enable.idempotence", False),
        ("enable.gapless.guarantee", "false"),
        ("message.timeout.ms", 30_000),
        ("delivery.timeout.ms", 30_000),
        ("retries", 3),
        ("partitioner", "random"),
        ("topic.partitioner", "Random"),
        ("queuing.strategy", "lifo"),
        ("delivery.report.only.error", True),
        ("transactional.id", "mine"),
        ("check.crcs", False),
        ("test.mock.num.brokers", 1),
    ],
)
def test_a_property_that_would_void_a_promise_is_refused(name, value):
    with pytest.raises(ConfigurationError, match=rf"\[kafka\] .*{name.removeprefix('topic.')}.* is refused"):
        producer({name: value})


def test_an_unknown_property_is_named():
    with pytest.raises(ConfigurationError, match=r"lingre\.ms"):
        producer({"lingre.ms": 5})


def test_harmless_properties_pass_through(settings, ledger, topics):
    topic = topics.create(config={"max.message.bytes": "2048"})
    ledger.record(topic, "a", bytes(50_000))  # it fits only if it is compressed
    with running(
        Relay(changed(settings, kafka={"acks": "all", "enable.idempotence": True, "compression.type": "zstd"}))
    ):
        ledger.drained()
    ledger.check(topics, topic)
