"""Publish a backlog. The clock is the broker's, from the first message to the last, so nobody pays for starting."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from benchmarks import backlogs, events, peer, textbook, usage
from benchmarks.arrivals import Arrivals
from benchmarks.backlogs import MILLION, Drained, scaled
from benchmarks.case import Case, Figures, at_least, at_most
from benchmarks.events import Load
from benchmarks.stage import Stage, python, settle

SLOW_SHARE = 0.2  # of the events, for the slower peers, whose rates are steady
DEFAULT_QUEUE = 8192
TUNED = "tuned Debezium"


def drain(load: Load, stage: Stage) -> Iterator[Figures]:
    full, fewer = scaled(stage, load), scaled(stage, load, SLOW_SHARE)
    for run in range(stage.runs):
        tuned = _tuned(stage, full, run).rate  # first, because warming Debezium warms the broker too
        ours = backlogs.drain(stage, full, run).rate
        figures = {"ours": ours, "peer": tuned}
        # A backlog that fits in its default queue would be decoded before the clock starts.
        if fewer.count > DEFAULT_QUEUE:
            figures["debezium_defaults"] = peer.drain(stage, peer.worker(stage, peer.DEFAULTS), peer.DEFAULTS, fewer)
        yield figures


def memory(stage: Stage) -> Iterator[Figures]:
    load = scaled(stage, MILLION)
    for run in range(stage.runs):
        yield {"peer": _tuned(stage, load, run).megabytes, "ours": backlogs.drain(stage, load, run).megabytes}


def drain_textbook(stage: Stage) -> Iterator[Figures]:
    for _ in range(stage.runs):
        ours = backlogs.drain_afresh(stage, scaled(stage, MILLION)).rate  # in turn with the peer
        yield {"ours": ours, "peer": _textbook(stage, scaled(stage, MILLION, SLOW_SHARE))}


@cache
def _tuned(stage: Stage, load: Load, run: int) -> Drained:
    tuning = peer.for_throughput(load)
    connect = peer.worker(stage, tuning)
    if run == 0:  # the compiler has not met events of this shape
        peer.drain(stage, connect, tuning, replace(load, count=load.count // 5))
    return Drained(peer.drain(stage, connect, tuning, load), usage.peak_megabytes(connect.pid))


def _textbook(stage: Stage, load: Load) -> float:
    arrivals = Arrivals(stage.services.bootstrap_servers, load)
    with stage.database() as settings:
        textbook.create_tables(settings)
        events.fill(settings, events.TEXTBOOK, load, arrivals.topics)
        settle(settings)
        python(settings, "benchmarks.textbook")
    return arrivals.finish().rate


def _race(work: str, load: Load, ratio: float) -> Case:
    return Case(work, TUNED, "events/s", partial(drain, load), at_least(ratio))


# `memory` comes before larger events can raise the worker's peak.
CASES = {
    "drain": _race("Publish 1M events of 256 B over 10,000 keys", MILLION, 2),
    "memory": Case("Peak resident size during `drain`", TUNED, "MB", memory, at_most(0.2)),
    "drain_textbook": Case("The work of `drain`", "a textbook relay", "events/s", drain_textbook, at_least(4)),
    "drain_1k": _race("Publish 300,000 events of 1 kB", Load(300_000, size=1000), 2),
    "drain_100k": _race("Publish 4,000 events of 100 kB", Load(4000, size=100_000), 1),
    "drain_hot_key": _race("Publish 300,000 events on one key", Load(300_000, keys=1), 1),
}
