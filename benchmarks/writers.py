"""How many transactions 32 writers commit in a second, with each contender publishing their events meanwhile."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from multiprocessing import get_context
from statistics import median
from uuid import UUID, uuid4

from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from benchmarks import peer, recording, textbook
from benchmarks.case import Case, Figures, at_least
from benchmarks.recording import TOPIC, Data
from benchmarks.stage import Stage, background
from outbox.settings import Settings
from tests.support import debezium
from tests.support.running import ROOT, environment
from tests.support.waiting import wait_until

PROCESSES, THREADS = 4, 8
Write = Callable[[Session, Data], None]
Publisher = Callable[[Stage], AbstractContextManager[Settings]]  # a database, with its events being published


class Base(DeclarativeBase):
    pass


class DebeziumRow(Base):
    __tablename__ = debezium.TABLE
    id: Mapped[UUID] = mapped_column(primary_key=True, default=uuid4)
    aggregatetype: Mapped[str]
    aggregateid: Mapped[str]
    type: Mapped[str]
    payload: Mapped[str]


def debeziums(session: Session, data: Data) -> None:
    for each in data:
        session.add(DebeziumRow(aggregatetype=TOPIC, aggregateid="key", type=TOPIC, payload=json.dumps(each)))


def writers(stage: Stage) -> Iterator[Figures]:
    each = stage.scaled(150, least=10)
    stage.topics.create(6, name=TOPIC)
    with ProcessPoolExecutor(PROCESSES, get_context("spawn")) as pool:

        def commit(settings: Settings, write: Write, each: int) -> float:
            count, published = PROCESSES * THREADS * each, sum(stage.topics.ends(TOPIC))
            jobs = [pool.submit(_write, settings, write, each) for _ in range(PROCESSES)]
            starts, ends = zip(*(job.result() for job in jobs), strict=True)
            wait_until(lambda: sum(stage.topics.ends(TOPIC)) >= published + count, what="the events to arrive")
            return count / (max(ends) - min(starts))

        def rate(publisher: Publisher, write: Write) -> float:
            with publisher(stage) as settings:
                commit(settings, write, 5)  # waits for the writers and the publisher to start
                return commit(settings, write, each)

        rate(_debezium, debeziums)  # the compiler has not met small transactions
        runs = [
            {
                "debezium": rate(_debezium, debeziums),
                "ours": rate(_relay, recording.ours),
                "textbook": rate(_textbook, recording.textbooks),
            }
            for _ in range(stage.runs)
        ]
    better = max("debezium", "textbook", key=lambda name: median(run[name] for run in runs))
    return (run | {"peer": run[better]} for run in runs)


@contextmanager
def _relay(stage: Stage) -> Iterator[Settings]:
    with stage.database() as settings, background(settings, "relay"):
        textbook.create_tables(settings)
        yield settings


@contextmanager
def _debezium(stage: Stage) -> Iterator[Settings]:
    """Tuned for throughput, which leaves the writers more of the processor than tuning for latency would."""
    connect = peer.worker(stage, peer.THROUGHPUT)
    with peer.database(stage) as settings, connect.connector(settings.database_url, peer.THROUGHPUT):
        textbook.create_tables(settings)
        yield settings


@contextmanager
def _textbook(stage: Stage) -> Iterator[Settings]:
    with stage.database() as settings:
        textbook.create_tables(settings)
        command = [sys.executable, "-m", "benchmarks.textbook", "--forever"]
        with subprocess.Popen(command, env=environment(settings), cwd=ROOT) as relay:
            try:
                yield settings
            finally:
                relay.kill()


def _write(settings: Settings, write: Write, each: int) -> tuple[float, float]:
    data = recording.documents(1, 700)
    with textbook.connected(settings) as engine, ThreadPoolExecutor(THREADS) as pool:
        for connection in [engine.connect() for _ in range(THREADS)]:
            connection.close()
        started = time.time()
        list(pool.map(lambda _: recording.transaction(engine, write, data), range(THREADS * each)))
        return started, time.time()


AGAINST = "the better of Debezium and a textbook relay"
EXTRAS = {"writers_32": Case("32 writers, with the relay running", AGAINST, "transactions/s", writers, at_least(1))}
