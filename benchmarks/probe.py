"""Commit events one at a time from another process, and time each from just before COMMIT to a plain consumer."""

import random
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from itertools import accumulate
from multiprocessing import get_context
from statistics import quantiles
from typing import NamedTuple

import psycopg
from confluent_kafka import Consumer, Producer, TopicPartition

import outbox
from benchmarks import events
from benchmarks.arrivals import PATIENCE_SECONDS
from benchmarks.stage import Stage, require
from outbox.settings import Settings
from tests.support import debezium

WRITERS = 4  # so that one slow commit does not hold up the next event
Write = Callable[[psycopg.Connection, str, str, bytes], Callable[[], object] | None]  # returns what follows the COMMIT


class Sample(NamedTuple):
    committed_at: float
    milliseconds: float


def ours(connection: psycopg.Connection, topic: str, key: str, payload: bytes) -> None:
    outbox.record(connection, topic, payload, key=key)


def debeziums(connection: psycopg.Connection, topic: str, key: str, payload: bytes) -> None:
    row = (uuid.uuid4(), topic, key, topic, payload.decode())
    connection.execute(f"INSERT INTO {debezium.TABLE} VALUES (%s, %s, %s, %s, %s)", row)


def dual_write(
    servers: str, connection: psycopg.Connection, topic: str, key: str, payload: bytes
) -> Callable[[], None]:
    """The writer publishes by itself after its COMMIT. That can lose events, and no outbox can be quicker."""
    debeziums(connection, topic, key, payload)
    producer = _producer(servers)
    producer.poll(0)
    return partial(producer.produce, topic, payload, key)


@cache
def _producer(servers: str) -> Producer:
    return Producer({"bootstrap.servers": servers, "linger.ms": 0, "enable.idempotence": True, "log_level": 3})


def percentile(samples: list[Sample], rank: int) -> float:
    return quantiles((sample.milliseconds for sample in samples), n=100, method="inclusive")[rank - 1]


def reader(settings: Settings, topic: str) -> Consumer:
    """The client's default settings, on the only partition."""
    consumer = Consumer({"bootstrap.servers": settings.bootstrap_servers, "group.id": "unused"})
    consumer.assign([TopicPartition(topic, 0, 0)])
    return consumer


class Probe:
    """One topic's writer and reader. Use it inside a `with` block."""

    def __init__(
        self, stage: Stage, settings: Settings, write: Write = ours, *, topic_config: dict[str, str] | None = None
    ) -> None:
        self._url, self._write, self._topic = str(settings.database_url), write, stage.topics.create(1, topic_config)
        self._reader = reader(settings, self._topic)
        self._writer = ProcessPoolExecutor(1, get_context("spawn"))  # it must not share the reader's interpreter lock

    def __enter__(self) -> "Probe":
        self._writer.submit(_commit, self._url, self._write, self._topic, []).result()  # so that it has started
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.shutdown(cancel_futures=True)
        self._reader.close()

    def warm_up(self, count: int = 1000) -> None:
        """Waits for the publisher to start, and runs its path for small transactions."""
        self.measure(1, 1000)
        self.measure(count, 1000)

    def measure(self, count: int, rate: float, seed: int = 0) -> list[Sample]:
        """Events come at random, as requests do, and the same seed gives every contender the same instants."""
        chance = random.Random(seed)
        offsets = list(accumulate(chance.expovariate(rate) for _ in range(count)))
        writing = self._writer.submit(_commit, self._url, self._write, self._topic, offsets)
        received = {}
        while len(received) < count and (message := self._reader.poll(PATIENCE_SECONDS)) is not None:
            now = time.time()
            received.setdefault(int(message.value()[events.NUMBER]), now)
        committed = writing.result()
        require(len(received) == count, f"only {len(received):,} of {count:,} events arrived")
        return [Sample(at, (received[number] - at) * 1000) for number, at in enumerate(committed)]


def _commit(url: str, write: Write, topic: str, offsets: list[float]) -> list[float]:
    committed, payloads = [0.0] * len(offsets), [events.payload(number) for number in range(len(offsets))]
    start = time.time() + 0.1

    def work(writer: int) -> None:
        with psycopg.connect(url, prepare_threshold=None) as connection:
            for number in range(writer, len(offsets), WRITERS):
                time.sleep(max(0, start + offsets[number] - time.time()))
                afterwards = write(connection, topic, f"key-{number % 1000}", payloads[number])
                committed[number] = time.time()
                connection.commit()
                if afterwards:
                    afterwards()

    with ThreadPoolExecutor(WRITERS) as pool:
        list(pool.map(work, range(WRITERS)))
    return committed
