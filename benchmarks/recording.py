"""What recording costs the application. Each transaction inserts a row of its own, through the ORM, and commits."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from sqlalchemy import Engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import outbox
from benchmarks import events, textbook
from benchmarks.case import Case, Figures, at_most
from benchmarks.stage import Stage, require, sql
from benchmarks.textbook import Effect
from outbox.settings import Settings

Data = list[dict[str, object]]
TOPIC, WARM_UP = "orders", 20
ADD = "a textbook row"


def ours(session: Session, data: Data) -> None:
    if len(data) == 1:
        outbox.record(session, TOPIC, data[0], key="key")
    else:
        outbox.record_many(session, _messages(data))


async def ours_async(session: AsyncSession, data: Data) -> None:
    if len(data) == 1:
        await outbox.arecord(session, TOPIC, data[0], key="key")
    else:
        await outbox.arecord_many(session, _messages(data))


def textbooks(session: Session | AsyncSession, data: Data) -> None:
    session.add_all([textbook.row(TOPIC, each, "key") for each in data])


def added(
    run: Callable[[Settings, int, Data], Figures], rounds: int, many: int, size: int, stage: Stage
) -> Iterator[Figures]:
    """The median transaction with the events, less the median without. The three kinds take turns."""
    rounds = stage.scaled(rounds, least=2 * WARM_UP)
    for _ in range(stage.runs):
        with stage.database() as settings:
            textbook.create_tables(settings)
            medians = run(settings, rounds, documents(many, size))
            for table in ("outbox.pending", "textbook_outbox"):
                require(sql(settings, f"SELECT count(*) FROM {table}") == rounds * many, f"{table} lacks events")
        bare = medians["bare"]
        yield {"ours": medians["ours"] - bare, "peer": medians["peer"] - bare, "bare_transaction": bare}


def _plain(settings: Settings, rounds: int, data: Data) -> Figures:
    writes = {"bare": lambda *_: None, "ours": ours, "peer": textbooks}
    times: dict[str, list[float]] = {name: [] for name in writes}
    with textbook.connected(settings) as engine:
        for _ in range(rounds):
            for name, write in writes.items():
                started = time.perf_counter()
                transaction(engine, write, data)
                times[name].append(time.perf_counter() - started)
    return _medians(times)


def _asynchronous(settings: Settings, rounds: int, data: Data) -> Figures:
    async def measure() -> Figures:
        engine = create_async_engine(textbook.address(settings.database_url))
        times: dict[str, list[float]] = {"bare": [], "ours": [], "peer": []}
        for _ in range(rounds):
            for name, taken in times.items():
                started = time.perf_counter()
                async with AsyncSession(engine) as session, session.begin():
                    session.add(Effect(number=0))
                    await session.flush()
                    if name == "ours":
                        await ours_async(session, data)
                    elif name == "peer":
                        textbooks(session, data)
                taken.append(time.perf_counter() - started)
        await engine.dispose()
        return _medians(times)

    return asyncio.run(measure())


def transaction(engine: Engine, write: Callable[[Session, Data], None], data: Data) -> None:
    with Session(engine) as session, session.begin():
        session.add(Effect(number=0))
        session.flush()  # as an application does to learn its row's id
        write(session, data)


def documents(count: int, size: int) -> Data:
    return [json.loads(events.payload(number, size)) for number in range(count)]


def _messages(data: Data) -> list[outbox.Message]:
    return [outbox.Message(TOPIC, each, key="key") for each in data]


def _medians(times: dict[str, list[float]]) -> Figures:
    return {name: median(taken[WARM_UP:]) * 1000 for name, taken in times.items()}


WORK = "Time that `record()` adds to a transaction, commit included"
CASES = {"record": Case(WORK, ADD, "ms", partial(added, _plain, 2000, 1, 256), at_most(0.75))}
EXTRAS = {
    "record_many": Case("Time that `record_many()` of 100 adds", ADD, "ms", partial(added, _plain, 120, 100, 700)),
    "arecord": Case("Time that `arecord()` adds", ADD, "ms", partial(added, _asynchronous, 500, 1, 700)),
    "arecord_many": Case(
        "Time that `arecord_many()` of 100 adds", ADD, "ms", partial(added, _asynchronous, 120, 100, 700)
    ),
}
