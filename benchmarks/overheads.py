"""What the outbox costs apart from its throughput: starting, and writing to the log."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks import events, textbook
from benchmarks.arrivals import Arrivals
from benchmarks.backlogs import scaled
from benchmarks.case import Case, Figures
from benchmarks.events import Load
from benchmarks.stage import Stage, python, settle, sql

LOGGED = Load(30_000, size=700, keys=50_000, zipf=True)


def start_up(ours: list[str], peer: list[str], stage: Stage) -> Iterator[Figures]:
    for _ in range(stage.runs):
        yield {"ours": _milliseconds(ours), "peer": _milliseconds(peer)}


def _milliseconds(arguments: list[str]) -> float:
    times = []
    for _ in range(3):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        times.append(time.perf_counter() - started)
    return median(times) * 1000


def wal(stage: Stage) -> Iterator[Figures]:
    """From a checkpoint on, so that it includes the page images that a running server writes too."""
    load = scaled(stage, LOGGED)
    arrivals = Arrivals(stage.services.bootstrap_servers, load)

    def written(insert: str, *relay: str) -> float:
        with stage.database() as settings:
            textbook.create_tables(settings)
            settle(settings)
            start = sql(settings, "SELECT pg_current_wal_insert_lsn()")
            events.fill(settings, insert, load, arrivals.topics)
            python(settings, *relay)
            total = sql(settings, "SELECT pg_current_wal_insert_lsn() - %s::pg_lsn", start)
        arrivals.finish()
        return float(total) / load.count

    for _ in range(stage.runs):
        ours = written(events.OURS, "outbox", "relay", "--once")
        yield {"ours": ours, "peer": written(events.TEXTBOOK, "benchmarks.textbook")}


IMPORT = partial(start_up, ["-c", "import sqlalchemy.orm; from outbox import record"], ["-c", "import sqlalchemy.orm"])
EXTRAS = {
    "import": Case("Start Python, and import SQLAlchemy and `outbox.record`", "SQLAlchemy alone", "ms", IMPORT),
    "cli": Case("`outbox --help`", "Python alone", "ms", partial(start_up, ["-m", "outbox", "--help"], ["-c", ""])),
    "wal": Case("WAL to record and publish an event of 700 B", "a textbook outbox", "bytes", wal),
}
