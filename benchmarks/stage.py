"""What every benchmark is given."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import psycopg
from sqlalchemy import make_url

import outbox
from outbox import migrations
from outbox.console.sandbox import Sandbox
from outbox.settings import Settings
from tests.support.running import ROOT, environment
from tests.support.topics import Topics

PAYLOAD_BYTES = 256


@dataclass
class Stage:
    services: Sandbox
    runs: int
    scale: float

    def __post_init__(self) -> None:
        self.topics = Topics(self.services.bootstrap_servers)

    @contextmanager
    def database(self, copy_of: Settings | None = None) -> Iterator[Settings]:
        """A new database with the outbox tables, or a copy of another."""
        server = self.services.database_url
        url = make_url(self.services.create_database())
        with psycopg.connect(server, autocommit=True) as admin:
            if copy_of:
                admin.execute(f"DROP DATABASE {url.database}")
                admin.execute(f"CREATE DATABASE {url.database} TEMPLATE {make_url(str(copy_of.database_url)).database}")
            settings = outbox.configure(
                database_url=url.render_as_string(hide_password=False),
                bootstrap_servers=self.services.bootstrap_servers,
            )
            migrations.migrate(settings)
            admin.execute("CHECKPOINT")  # so that no run pays for an earlier one's writes
            yield settings
            admin.execute(f"DROP DATABASE {url.database} WITH (FORCE)")


class Case(NamedTuple):
    measure: Callable[[Stage], Iterator[tuple[float, float]]]  # for each run, our figure and the peer's
    target: str
    is_met: Callable[[float, float], bool]
    unit: str = "events/s"


def race(measure: Callable[[Stage], Iterator[tuple[float, float]]], *, target: float) -> Case:
    return Case(measure, f"{target:g}x", lambda ours, peer: ours >= target * peer)


def python(settings: Settings, module: str, *arguments: object) -> str:
    """Run a module in a process of its own, and return what it prints."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    ended = subprocess.run(command, env=environment(settings), cwd=ROOT, capture_output=True, text=True, timeout=1200)
    if ended.returncode:
        raise SystemExit(f"{module} failed:\n{ended.stderr}")
    return ended.stdout


def require(holds: object, fault: str) -> None:
    if not holds:
        raise SystemExit(f"The run is void: {fault}.")
