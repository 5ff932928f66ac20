"""The 99th percentile of the time from just before COMMIT to a plain consumer."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import psycopg

from benchmarks import backlogs, peer, probe
from benchmarks.backlogs import MILLION, scaled
from benchmarks.case import Case, Figures, at_most, under
from benchmarks.draining import TUNED
from benchmarks.probe import Probe, Sample, percentile
from benchmarks.stage import Stage, background, require, settle, sql
from outbox.settings import Settings

FAIR_MILLISECONDS = 100
BUSY_ROWS, BUSY_EVERY_SECONDS = 1_000_000, 4
DEFAULTS_SHARE = 0.3  # of the events; its latency is a steady function of its poll interval


def latency(count: int, rate: float, stage: Stage) -> Iterator[Figures]:
    count, fewer = stage.scaled(count, least=20), stage.scaled(int(count * DEFAULTS_SHARE), least=20)
    for run in range(stage.runs):
        with _debezium(stage, peer.LATENCY) as (_, writer):
            tuned = writer.measure(count, rate, run)
        with _relay(stage) as (_, writer):
            ours = writer.measure(count, rate, run)
        figures = _compared(ours, tuned) | {
            "our_events_per_second": _rate(ours),
            "peer_events_per_second": _rate(tuned),
        }
        if run == 0:  # no target rests on these
            floor = _dual_write(stage, count, rate, run)
            figures |= {"dual_write": percentile(floor, 99), "dual_write_median": percentile(floor, 50)}
            with _debezium(stage, peer.DEFAULTS) as (_, writer):
                figures["debezium_defaults"] = percentile(writer.measure(fewer, rate, run), 99)
        yield figures


def latency_busy(stage: Stage) -> Iterator[Figures]:
    count = stage.scaled(500, least=100)
    with stage.database() as original:
        sql(original, f"CREATE TABLE accounts AS SELECT generate_series(1, {stage.scaled(BUSY_ROWS)}) id, 0 balance")
        settle(original)
        for run in range(stage.runs):
            with _debezium(stage, peer.LATENCY, original) as (settings, writer), _updating(settings):
                tuned = writer.measure(count, 50, run)
            with _relay(stage, original) as (settings, writer), _updating(settings):
                ours = writer.measure(count, 50, run)
            yield _compared(ours, tuned)


def old_snapshot(stage: Stage) -> Iterator[Figures]:
    """One relay throughout: under the snapshot, and again once that has ended and vacuum has cleaned up."""
    load, count = scaled(stage, MILLION), stage.scaled(800)
    original, arrivals = backlogs.backlog(stage, load)
    for run in range(stage.runs):
        with (
            stage.database(copy_of=original) as settings,
            psycopg.connect(str(settings.database_url), autocommit=True) as report,
            Probe(stage, settings) as writer,
        ):
            report.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM outbox.events LIMIT 1")
            with background(settings, "relay"):
                arrivals.wait_for(load.count)
                arrivals.finish()
                writer.warm_up(100)
                held = writer.measure(count, 200, run)
                report.execute("COMMIT")
                settle(settings)
                free = writer.measure(count, 200, run)
        yield {"ours": percentile(held, 99), "peer": percentile(free, 99)}


def fairness(stage: Stage) -> Iterator[Figures]:
    """Only events committed between the backlog's first message and its last count."""
    load = scaled(stage, MILLION)
    original, arrivals = backlogs.backlog(stage, load)
    for run in range(stage.runs):
        samples: list[Sample] = []
        with (
            stage.database(copy_of=original) as settings,
            Probe(stage, settings) as writer,
            background(settings, "relay"),
        ):
            arrivals.wait_for(1)
            while not samples or arrivals.count() < load.count:
                samples += writer.measure(100, 100, run + len(samples))
        span = arrivals.finish()
        beside = [sample for sample in samples if span.first <= sample.committed_at <= span.last]
        require(len(beside) > 1, "the backlog was gone before the first fresh event; use a larger --scale")
        yield {"ours": percentile(beside, 99), "peer": FAIR_MILLISECONDS, "our_median": percentile(beside, 50)}


@contextmanager
def _relay(stage: Stage, copy_of: Settings | None = None) -> Iterator[tuple[Settings, Probe]]:
    with stage.database(copy_of) as settings, background(settings, "relay"), Probe(stage, settings) as writer:
        writer.warm_up()
        yield settings, writer


@contextmanager
def _debezium(stage: Stage, tuning: peer.Tuning, copy_of: Settings | None = None) -> Iterator[tuple[Settings, Probe]]:
    connect = peer.worker(stage, tuning)
    with (
        peer.database(stage, copy_of) as settings,
        connect.connector(settings.database_url, tuning),
        Probe(stage, settings, probe.debeziums) as writer,
    ):
        writer.warm_up(3000 if tuning is peer.LATENCY else 100)
        yield settings, writer


@contextmanager
def _updating(settings: Settings) -> Iterator[None]:
    """Update every account in one statement, again and again, for the length of the block."""
    ended = threading.Event()

    def update() -> None:
        while not ended.is_set():
            started = time.monotonic()
            sql(settings, "UPDATE accounts SET balance = balance + 1")
            ended.wait(started + BUSY_EVERY_SECONDS - time.monotonic())

    with ThreadPoolExecutor(1) as pool:
        updating = pool.submit(update)
        try:
            yield
        finally:
            ended.set()
        updating.result()


def _compared(ours: list[Sample], tuned: list[Sample]) -> Figures:
    medians = {"our_median": percentile(ours, 50), "peer_median": percentile(tuned, 50)}
    return {"ours": percentile(ours, 99), "peer": percentile(tuned, 99)} | medians


def _dual_write(stage: Stage, count: int, rate: float, seed: int) -> list[Sample]:
    write = partial(probe.dual_write, stage.services.bootstrap_servers)
    with peer.database(stage) as settings, Probe(stage, settings, write) as writer:
        writer.warm_up()
        return writer.measure(count, rate, seed)


def _rate(samples: list[Sample]) -> float:
    """What the writers reached, which on a slow disk may be less than was asked."""
    instants = [sample.committed_at for sample in samples]
    return (len(instants) - 1) / (max(instants) - min(instants))


CASES = {
    "latency_idle": Case("p99 at 10 events/s", TUNED, "ms", partial(latency, 200, 10), at_most(1)),
    "latency_load": Case("p99 at 1,000 events/s", TUNED, "ms", partial(latency, 6000, 1000), at_most(1)),
    "latency_busy": Case(
        "p99 at 50 events/s, beside updates of 1M other rows", TUNED, "ms", latency_busy, at_most(0.05)
    ),
    "old_snapshot": Case("p99 after 1M events under a held snapshot", "without it", "ms", old_snapshot, at_most(2)),
    "fairness": Case("p99 beside another topic's 1M backlog", "the limit", "ms", fairness, under(FAIR_MILLISECONDS)),
}
