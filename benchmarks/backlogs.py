"""Our side of a drain. A backlog is filled once, and each run gets a copy of its database."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from benchmarks import events, usage
from benchmarks.arrivals import Arrivals, Span
from benchmarks.events import Load
from benchmarks.stage import Stage, background, settle, sql
from outbox.settings import Settings
from tests.support.waiting import wait_until

MILLION = Load(1_000_000)
Fill = Callable[[Settings, Load, list[str]], None]


class Backlog(NamedTuple):
    original: Settings
    arrivals: Arrivals


class Drained(NamedTuple):
    span: Span
    megabytes: float

    @property
    def rate(self) -> float:
        return self.span.rate


def scaled(stage: Stage, load: Load, share: float = 1) -> Load:
    return replace(load, count=stage.scaled(int(load.count * share)))


def in_bulk(settings: Settings, load: Load, topics: list[str]) -> None:
    events.fill(settings, events.OURS, load, topics)


def backlog(stage: Stage, load: Load, fill: Fill = in_bulk) -> Backlog:
    return _filled(stage, load, fill)  # `cache` would tell a default from the same value given


@cache
def _filled(stage: Stage, load: Load, fill: Fill) -> Backlog:
    arrivals = Arrivals(stage.services.bootstrap_servers, load)
    settings = stage.kept.enter_context(stage.database())
    fill(settings, load, arrivals.topics)
    settle(settings)
    return Backlog(settings, arrivals)


def publish(settings: Settings, arrivals: Arrivals, count: int) -> float:
    """Run a relay until `count` events have arrived, and return its peak resident size."""
    with background(settings, "relay") as relay:
        arrivals.wait_for(count)
        return usage.peak_megabytes(relay.pid)


@cache
def drain(stage: Stage, load: Load, run: int) -> Drained:
    """`run` only tells one run from another, for the cases that share them."""
    return drain_afresh(stage, load)


def drain_afresh(stage: Stage, load: Load, fill: Fill = in_bulk) -> Drained:
    original, arrivals = backlog(stage, load, fill)
    with stage.database(copy_of=original) as settings:
        megabytes = publish(settings, arrivals, load.count)
    return Drained(arrivals.finish(), megabytes)


def drain_compacted(stage: Stage, load: Load) -> tuple[float, int]:
    """The same backlog and topic as `drain_afresh`. Returns the rate, and how many offsets went to markers."""
    original, arrivals = backlog(stage, load)
    with stage.database(copy_of=original) as settings, arrivals.compacted(), background(settings, "relay"):
        arrivals.wait_for(load.count)
        wait_until_sent(settings)  # the markers were counted too, and the last transaction may be open
    offsets, span = arrivals.count(), arrivals.finish()
    return span.rate, offsets - span.count


def wait_until_sent(settings: Settings) -> None:
    wait_until(lambda: not sql(settings, "SELECT EXISTS (SELECT FROM outbox.pending)"))
