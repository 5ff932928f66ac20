"""Our side of a drain. A backlog is filled once, and each run gets a copy of its database."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from benchmarks import events, usage
from benchmarks.arrivals import Arrivals
from benchmarks.events import Load
from benchmarks.stage import Stage, background, settle
from outbox.settings import Settings

MILLION = Load(1_000_000)


class Backlog(NamedTuple):
    original: Settings
    arrivals: Arrivals


class Drained(NamedTuple):
    rate: float
    megabytes: float


def scaled(stage: Stage, load: Load, share: float = 1) -> Load:
    return replace(load, count=stage.scaled(int(load.count * share)))


@cache
def backlog(stage: Stage, load: Load) -> Backlog:
    arrivals = Arrivals(stage.services.bootstrap_servers, load)
    settings = stage.kept.enter_context(stage.database())
    events.fill(settings, events.OURS, load, arrivals.topics)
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


def drain_afresh(stage: Stage, load: Load) -> Drained:
    original, arrivals = backlog(stage, load)
    with stage.database(copy_of=original) as settings:
        megabytes = publish(settings, arrivals, load.count)
    return Drained(arrivals.finish().rate, megabytes)
