"""How Debezium is tuned, and its warmed workers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache

from benchmarks import events
from benchmarks.arrivals import Arrivals, Span
from benchmarks.events import Load
from benchmarks.stage import Stage, settle, sql
from outbox.settings import Settings
from tests.support import debezium
from tests.support.debezium import Debezium

Tuning = Mapping[str, object]

# The compiler is still at work after 500,000 events, and starts again on meeting a second connector.
WARM_UP, WARM_UP_ROUNDS = 200_000, 4

TUNED_JVM = ("-Xms1g", "-Xmx1g", "-XX:+UseParallelGC")
DEFAULTS: Tuning = {}
_LEAN = {
    "extended.headers.enabled": "false",
    "statistics.metrics.enabled": "false",
    # Connect's own choice is one request at a time. Idempotence keeps the order with five.
    "producer.override.enable.idempotence": "true",
    "producer.override.max.in.flight.requests.per.connection": 5,
}
THROUGHPUT: Tuning = _LEAN | {
    "max.batch.size": 1024,
    "max.queue.size": 4096,
    "poll.interval.ms": 5,
    "producer.override.batch.size": 131_072,
    "producer.override.linger.ms": 10,
}
LARGE_EVENTS: Tuning = THROUGHPUT | {
    "max.batch.size": 32,
    "max.queue.size": 128,
    "poll.interval.ms": 1,
    "producer.override.batch.size": 1_000_000,
    "producer.override.send.buffer.bytes": -1,  # the kernel sizes it
}
LATENCY: Tuning = _LEAN | {"max.batch.size": 1, "poll.interval.ms": 1, "producer.override.linger.ms": 0}

# Our headers, with values as long as ours. Debezium's own `id` header stands for ce_id. A constant costs it less from a
# transform than from a column, but the transform would read "1.0" as a number and send "1".
_INSERT_HEADER = "org.apache.kafka.connect.transforms.InsertHeader"
_CONSTANT_HEADERS = {"ce_source": "outbox", "ce_origin": "abcdefg.hijklmn", "content-type": "application/json"}
_FROM_COLUMNS = "type:header:ce_type,ce_specversion:header,ce_time:header,ce_sequence:header"
SAME_WIRE: Tuning = THROUGHPUT | {
    "header.converter": "org.apache.kafka.connect.storage.StringConverter",
    "transforms": ",".join(["outbox", *_CONSTANT_HEADERS]),
    "transforms.outbox.table.fields.additional.placement": _FROM_COLUMNS,
    **{
        f"transforms.{name}.{option}": setting
        for name, value in _CONSTANT_HEADERS.items()
        for option, setting in {"type": _INSERT_HEADER, "header": name, "value.literal": value}.items()
    },
}
HEADER_COLUMNS = f"""
CREATE SEQUENCE stamps;
ALTER TABLE {debezium.TABLE}
    ADD ce_specversion text DEFAULT '1.0',
    ADD ce_time text DEFAULT to_char(now() AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'),
    ADD ce_sequence text DEFAULT lpad(nextval('stamps')::text, 19, '0')"""

# A text column costs Debezium less than bytea, which pgoutput sends as hexadecimal. It is compressed as ours is.
COMPRESS = f"""
DO $$ BEGIN ALTER TABLE {debezium.TABLE} ALTER payload SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN NULL; END $$"""


def for_throughput(load: Load) -> Tuning:
    return LARGE_EVENTS if load.size > 10_000 else THROUGHPUT


def worker(stage: Stage, tuning: Tuning) -> Debezium:
    return _warmed(stage, tuned=tuning is not DEFAULTS)


@contextmanager
def database(stage: Stage, copy_of: Settings | None = None) -> Iterator[Settings]:
    with stage.database(copy_of) as settings:
        debezium.prepare(settings.database_url)
        sql(settings, COMPRESS)
        yield settings


def drain(stage: Stage, connect: Debezium, tuning: Tuning, load: Load) -> Span:
    """The slot is older than the backlog, and the connector younger. No other contender's WAL lies between."""
    arrivals = Arrivals(stage.services.bootstrap_servers, load)
    with database(stage) as settings:
        if tuning is SAME_WIRE:
            sql(settings, HEADER_COLUMNS)
        events.fill(settings, events.DEBEZIUM, load, arrivals.topics)
        settle(settings)
        with connect.connector(settings.database_url, tuning):
            arrivals.wait_for(load.count)
    return arrivals.finish()


@cache
def _warmed(stage: Stage, *, tuned: bool) -> Debezium:
    flags, tuning = (TUNED_JVM, THROUGHPUT) if tuned else (debezium.STOCK_JVM, DEFAULTS)
    connect = stage.kept.enter_context(Debezium(stage.services.bootstrap_servers, flags))
    for _ in range(WARM_UP_ROUNDS if tuned else WARM_UP_ROUNDS // 2):
        drain(stage, connect, tuning, Load(stage.scaled(WARM_UP)))
    return connect
