"""The 99th percentile of the time from just before COMMIT to a plain consumer."""

from collections.abc import Iterator
from functools import partial

import psycopg

from benchmarks import backlogs, peer, probe
from benchmarks.backlogs import MILLION, scaled
from benchmarks.case import Case, Figures, at_most, under
from benchmarks.draining import TUNED
from benchmarks.probe import Probe, Sample, percentile
from benchmarks.stage import Stage, background, require, settle

FAIR_MILLISECONDS = 100
DEFAULTS_SHARE = 0.3  # of the events; its latency is a steady function of its poll interval


def latency(count: int, rate: float, stage: Stage) -> Iterator[Figures]:
    count, fewer = stage.scaled(count, least=20), stage.scaled(int(count * DEFAULTS_SHARE), least=20)
    for run in range(stage.runs):
        tuned = _debezium(stage, peer.LATENCY, count, rate, run)
        with stage.database() as settings, background(settings, "relay"), Probe(stage, settings) as writer:
            writer.warm_up()
            ours = writer.measure(count, rate, run)
        floor = _dual_write(stage, count, rate, run)
        yield {
            "ours": percentile(ours, 99),
            "peer": percentile(tuned, 99),
            "debezium_defaults": percentile(_debezium(stage, peer.DEFAULTS, fewer, rate, run), 99),
            "our_median": percentile(ours, 50),
            "peer_median": percentile(tuned, 50),
            "dual_write": percentile(floor, 99),
            "dual_write_median": percentile(floor, 50),
            "our_events_per_second": _rate(ours),
            "peer_events_per_second": _rate(tuned),
        }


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


def _debezium(stage: Stage, tuning: peer.Tuning, count: int, rate: float, seed: int) -> list[Sample]:
    connect = peer.worker(stage, tuning)
    with (
        peer.database(stage) as settings,
        connect.connector(settings.database_url, tuning),
        Probe(stage, settings, probe.debeziums) as writer,
    ):
        writer.warm_up(3000 if tuning is peer.LATENCY else 100)
        return writer.measure(count, rate, seed)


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
    "latency_idle": Case("p99 at 10 events/s", TUNED, "ms", partial(latency, 200, 10), at_most(0.5)),
    "latency_load": Case("p99 at 1,000 events/s", TUNED, "ms", partial(latency, 6000, 1000), at_most(0.5)),
    "old_snapshot": Case("p99 after 1M events under a held snapshot", "without it", "ms", old_snapshot, at_most(2)),
    "fairness": Case("p99 beside another topic's 1M backlog", "the limit", "ms", fairness, under(FAIR_MILLISECONDS)),
}
