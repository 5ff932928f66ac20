"""One long backlog, drained in stretches: first with about 10M waiting, and last with over 10M sent.

The machine's speed drifts from minute to minute, so each stretch is compared with a drain of 1M that follows it.
"""

from collections.abc import Iterator
from functools import cache
from statistics import median
from typing import NamedTuple

from benchmarks import backlogs, events
from benchmarks.arrivals import Arrivals
from benchmarks.backlogs import MILLION, Drained, scaled
from benchmarks.case import Case, Figures, Target
from benchmarks.events import Load
from benchmarks.stage import Stage, settle
from outbox.settings import Settings

DEPTH = 10_000_000
STRETCH = 500_000
FLAT = 1.25  # times the memory at 1M


class Pair(NamedTuple):
    stretch: Drained
    million: Drained


class History(NamedTuple):
    settings: Settings  # every event in it has been sent, and is still in Kafka
    deep: list[Pair]
    kept: list[Pair]
    megabytes: float  # the most that any of its relays used


@cache
def history(stage: Stage) -> History:
    depth, stretch = stage.scaled(DEPTH), stage.scaled(STRETCH, least=50_000)
    load = Load(max(depth + (stage.runs - 1) * stretch, 3 * stage.runs * stretch))
    arrivals = Arrivals(stage.services.bootstrap_servers, load)
    settings = stage.kept.enter_context(stage.database())
    events.fill(settings, events.OURS, load, arrivals.topics, writers=2)
    settle(settings)

    def publish(count: int) -> Drained:
        megabytes = backlogs.publish(settings, arrivals, count)
        return Drained(arrivals.read(ordered=False), megabytes)

    def paired(drained: Drained) -> Pair:
        return Pair(drained, backlogs.drain_afresh(stage, scaled(stage, MILLION)))

    deep = [paired(publish(stretch)) for _ in range(stage.runs)]
    middle = publish(arrivals.missing())
    arrivals.require_all()
    kept = [paired(_on_top(stage, settings, Load(stretch))) for _ in range(stage.runs)]
    return History(settings, deep, kept, max(middle.megabytes, *(pair.stretch.megabytes for pair in deep + kept)))


def _on_top(stage: Stage, settings: Settings, load: Load) -> Drained:
    arrivals = Arrivals(stage.services.bootstrap_servers, load)
    events.fill(settings, events.OURS, load, arrivals.topics)
    settle(settings)
    megabytes = backlogs.publish(settings, arrivals, load.count)
    span = arrivals.read()
    arrivals.require_all()
    return Drained(span, megabytes)


def scale(stage: Stage) -> Iterator[Figures]:
    long = history(stage)
    for deep, kept, worse in zip(long.deep, long.kept, min(long.deep, long.kept, key=_ratio), strict=True):
        yield {
            "ours": worse.stretch.rate,
            "peer": worse.million.rate,
            "with_10m_waiting": deep.stretch.rate,
            "beside_10m_waiting": deep.million.rate,
            "with_10m_sent": kept.stretch.rate,
            "beside_10m_sent": kept.million.rate,
            "megabytes": long.megabytes,
            "megabytes_at_1m": worse.million.megabytes,
        }


def _ratio(pairs: list[Pair]) -> float:
    return median(pair.stretch.rate for pair in pairs) / median(pair.million.rate for pair in pairs)


def _holds(figures: Figures) -> bool:
    return figures["ours"] >= 0.8 * figures["peer"] and figures["megabytes"] <= FLAT * figures["megabytes_at_1m"]


WORK = "The slower drain of two: with 10M waiting, and with 10M sent"
CASES = {"scale": Case(WORK, "our own at 1M", "events/s", scale, Target("at least 0.8x, memory flat", _holds))}
