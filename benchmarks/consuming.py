"""Handle a topic's backlog. The clock runs from the first call of the handler to the last."""

from collections.abc import Iterator
from functools import cache, partial

from benchmarks import events, textbook
from benchmarks.case import Case, Figures, at_least
from benchmarks.events import Load
from benchmarks.stage import Stage, python, require, sql
from outbox.settings import Settings

Side = tuple[str, int]  # a contender and its number of events, since the slower would take too long over the same
TEXTBOOK = ("textbook", 4000)
MODULES = {"faststream": "benchmarks.faststream_inbox", "django": "benchmarks.django_contenders"}
FASTSTREAM, INBOX = ("faststream", 10_000), "FastStream with an inbox"


def consume(ours: Side, peer: Side, keys: int, stage: Stage) -> Iterator[Figures]:
    """The two take turns, because the machine's speed drifts."""
    for _ in range(stage.runs):
        yield {"ours": _rate(stage, ours, keys), "peer": _rate(stage, peer, keys)}


def handle(settings: Settings, name: str, topic: str, count: int) -> float:
    """Run a contender, check its effects, and return the seconds that it took."""
    textbook.create_tables(settings)
    module = MODULES.get(name.partition("_")[0], "benchmarks.contenders")
    seconds = float(python(settings, module, name, topic, count))
    if not name.endswith("call"):
        found = sql(settings, "SELECT ARRAY[count(*), count(DISTINCT number)] FROM effects")
        require(found == [count, count], f"{name} did not have one effect for each event")
    return seconds


@cache
def published(stage: Stage, load: Load) -> str:
    topic = stage.topics.create(1)
    with stage.database() as settings:
        events.fill(settings, events.OURS, load, [topic])
        python(settings, "outbox", "relay", "--once")
    return topic


def _rate(stage: Stage, side: Side, keys: int) -> float:
    name, count = side[0], stage.scaled(side[1])
    topic = published(stage, Load(count, keys=keys))
    with stage.database() as settings:
        return count / handle(settings, name, topic, count)


def _race(work: str, against: str, ours: Side, peer: Side, keys: int, ratio: float) -> Case:
    return Case(work, against, "events/s", partial(consume, ours, peer, keys), at_least(ratio))


CASES = {
    "handler": _race("One transaction for each event", "a textbook consumer", ("handler", 10_000), TEXTBOOK, 10_000, 2),
    "handler_faststream": _race("`@handler`", INBOX, ("handler", 10_000), FASTSTREAM, 10_000, 2),
    "handler_async": _race("An async `@handler` on asyncpg", INBOX, ("async_asyncpg", 10_000), FASTSTREAM, 10_000, 1.5),
    "batch": _race("`@batch`", "a textbook consumer", ("batch", 200_000), TEXTBOOK, 10_000, 30),
    "slow_handler": _race(
        "A 20 ms `@external` call, one partition, 1,000 keys",
        "a serial consumer",
        ("external_call", 20_000),
        ("serial_call", 150),
        1000,
        50,
    ),
}
