"""Publish a backlog. The clock is the broker's, from the first message to the last, so nobody pays for starting."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

from benchmarks import backlogs, events, peer, recorded, textbook, usage
from benchmarks.arrivals import COMPACTED, Arrivals
from benchmarks.backlogs import MILLION, Drained, scaled
from benchmarks.case import Case, Figures, at_least, at_most
from benchmarks.events import Load
from benchmarks.probe import Probe, percentile
from benchmarks.stage import Stage, background, python, require, settle
from outbox import wire

SLOW_SHARE = 0.2  # of the events, for the slower peers, whose rates are steady
DEFAULT_QUEUE = 8192
TUNED = "tuned Debezium"


def drain(load: Load, stage: Stage) -> Iterator[Figures]:
    fewer = scaled(stage, load, SLOW_SHARE)
    for run in range(stage.runs):
        turns = _beside_debezium(stage, load, run)
        figures = {"ours": turns["ours"].rate, "peer": turns["tuned"].rate}
        # A backlog that fits in its default queue would be decoded before the clock starts.
        if fewer.count > DEFAULT_QUEUE:
            connect = peer.worker(stage, peer.DEFAULTS)
            figures["debezium_defaults"] = peer.drain(stage, connect, peer.DEFAULTS, fewer).rate
        yield figures


def memory(stage: Stage) -> Iterator[Figures]:
    """Debezium's is that of its first run. It keeps one process, whose peak the later work could only raise."""
    runs = [_beside_debezium(stage, MILLION, run) for run in range(stage.runs)]
    for turns in runs:
        yield {"ours": turns["ours"].megabytes, "peer": runs[0]["tuned"].megabytes}


def drain_same_wire(stage: Stage) -> Iterator[Figures]:
    for run in range(stage.runs):
        turns = _beside_debezium(stage, MILLION, run)
        ours, theirs = turns["ours"].span, turns["same_wire"].span
        sent = {(wire.ID if name == wire.DEBEZIUM_ID else name, length) for name, length in theirs.headers}
        require(sent == ours.headers, f"these headers, or their lengths, differ: {sorted(sent ^ ours.headers)}")
        yield {"ours": ours.rate, "peer": theirs.rate, "headers": len(sent)}


def drain_textbook(stage: Stage) -> Iterator[Figures]:
    for run in range(stage.runs):
        turns = _beside_plain(stage, run)
        yield {"ours": turns["plain"], "peer": turns["drain_textbook"]}


def drain_recorded(stage: Stage) -> Iterator[Figures]:
    for run in range(stage.runs):
        turns = _beside_plain(stage, run)
        yield {"ours": turns["drain_recorded"], "peer": turns["plain"]}


def drain_compacted(stage: Stage) -> Iterator[Figures]:
    for run in range(stage.runs):
        turns = _beside_plain(stage, run)
        rate, markers = turns["drain_compacted"]
        require(markers, "the relay did not write the compacted topic in transactions")
        with (
            stage.database() as settings,
            Probe(stage, settings, topic_config=COMPACTED) as writer,
            background(settings, "relay"),
        ):
            writer.warm_up(300)
            samples = writer.measure(stage.scaled(300, least=20), 50, run)
        latency = {"our_median_ms": percentile(samples, 50), "our_p99_ms": percentile(samples, 99)}
        yield {"ours": rate, "peer": turns["plain"], "transaction_markers": markers} | latency


# The machine's speed drifts, so a figure is compared only with one taken beside it. Cases share a drain of ours by
# running their contenders just before and just after it.


@cache
def _beside_debezium(stage: Stage, load: Load, run: int) -> dict[str, Drained]:
    full = scaled(stage, load)
    turns = {"tuned": _debezium(stage, peer.for_throughput(load), full, run)}  # first: its warming warms the broker
    turns["ours"] = backlogs.drain_afresh(stage, full)
    if load == MILLION and "drain_same_wire" in stage.chosen:
        turns["same_wire"] = _debezium(stage, peer.SAME_WIRE, full, run)
    return turns


@cache
def _beside_plain(stage: Stage, run: int) -> dict[str, Any]:
    load, by_writers = scaled(stage, MILLION), scaled(stage, recorded.LOAD)
    backlogs.backlog(stage, load)  # so that no filling comes between the turns
    if "drain_recorded" in stage.chosen:
        backlogs.backlog(stage, by_writers, recorded.fill)
    turns: dict[str, Callable[[], object]] = {
        "drain_textbook": lambda: _textbook(stage, scaled(stage, MILLION, SLOW_SHARE)),
        "drain_recorded": lambda: backlogs.drain_afresh(stage, by_writers, recorded.fill).rate,
        "plain": lambda: backlogs.drain_afresh(stage, load).rate,
        "drain_compacted": lambda: backlogs.drain_compacted(stage, load),
    }
    return {name: turn() for name, turn in turns.items() if name == "plain" or name in stage.chosen}


def _debezium(stage: Stage, tuning: peer.Tuning, load: Load, run: int) -> Drained:
    connect = peer.worker(stage, tuning)
    if run == 0:  # the compiler has not met events of this shape
        peer.drain(stage, connect, tuning, replace(load, count=load.count // 4))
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


AS_DRAIN, OWN = "The work of `drain`", "our own `drain`"
RECORDED = "Publish 200,000 events from `record()` calls, with a trace header, on 50 topics"

# `memory` comes before larger events can raise the worker's peak.
CASES = {
    "drain": _race("Publish 1M events of 256 B over 10,000 keys", MILLION, 1.5),
    "drain_same_wire": Case(AS_DRAIN, f"{TUNED} with our headers", "events/s", drain_same_wire, at_least(2)),
    "memory": Case("Peak resident size during `drain`", TUNED, "MB", memory, at_most(0.2)),
    "drain_textbook": Case(AS_DRAIN, "a textbook relay", "events/s", drain_textbook, at_least(4)),
    "drain_recorded": Case(RECORDED, OWN, "events/s", drain_recorded, at_least(0.7)),
    "drain_compacted": Case(f"{AS_DRAIN}, on a compacted topic", OWN, "events/s", drain_compacted),
    "drain_1k": _race("Publish 300,000 events of 1 kB", Load(300_000, size=1000), 1.25),
    "drain_100k": _race("Publish 4,000 events of 100 kB", Load(4000, size=100_000), 1),
    "drain_hot_key": _race("Publish 300,000 events on one key", Load(300_000, keys=1), 1.25),
}
