"""Handle a topic's backlog. The clock runs from the first call of the handler to the last."""

from collections.abc import Iterator
from functools import partial

from sqlalchemy import func, select

from benchmarks import events, textbook
from benchmarks.stage import Stage, python, race, require


def consume(ours: tuple[str, int], peer: tuple[str, int], keys: int, stage: Stage) -> Iterator[tuple[float, float]]:
    """Each side is a contender's name and a number of events, since the slower would take too long over the same."""
    sides = [(name, int(count * stage.scale), stage.topics.create(1)) for name, count in (ours, peer)]
    with stage.database() as settings:
        for _, count, topic in sides:
            events.record(settings, topic, count, keys)
        python(settings, "outbox", "relay", "--once")
    for _ in range(stage.runs):
        yield _rate(stage, *sides[0]), _rate(stage, *sides[1])


def _rate(stage: Stage, name: str, count: int, topic: str) -> float:
    with stage.database() as settings:
        engine = textbook.engine(settings.database_url)
        textbook.Base.metadata.create_all(engine)
        seconds = float(python(settings, "benchmarks.contenders", name, topic, count))
        if not name.endswith("call"):
            with engine.connect() as connection:
                found = connection.execute(select(func.count(), func.count(textbook.Effect.number.distinct()))).one()
            require(found == (count, count), f"{name} did not have one effect for each event")
        engine.dispose()
    return count / seconds


CASES = {
    "handler": race(partial(consume, ("handler", 20_000), ("textbook", 10_000), 10_000), target=2),
    "batch": race(partial(consume, ("batch", 300_000), ("textbook", 10_000), 10_000), target=30),
    "slow_handler": race(partial(consume, ("external_call", 30_000), ("serial_call", 500), 1000), target=50),
}
