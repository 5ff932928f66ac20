"""What every benchmark is given."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg
from sqlalchemy import make_url

from outbox import migrations
from outbox.console.sandbox import Sandbox
from outbox.settings import Settings, load
from tests.support.running import ROOT, Service, environment
from tests.support.topics import Topics

# For every contender. Debezium needs the first, and the second keeps it from decoding a large transaction on disk.
# The others are a small production server's.
POSTGRES = {"wal_level": "logical", "logical_decoding_work_mem": "1GB", "shared_buffers": "1GB", "max_wal_size": "4GB"}


@dataclass(eq=False)
class Stage:
    """Hashable, so that `functools.cache` can share a backlog or a run between cases."""

    services: Sandbox
    chosen: Collection[str]  # the names of the cases that will be run
    runs: int
    scale: float
    kept: ExitStack  # what is shared lives until the last case has ended

    def __post_init__(self) -> None:
        self.topics = Topics(self.services.bootstrap_servers)

    def scaled(self, count: int, least: int = 100) -> int:
        return max(least, int(count * self.scale))

    @contextmanager
    def database(self, copy_of: Settings | None = None) -> Iterator[Settings]:
        """A new database with the outbox tables, or a copy of another."""
        url = make_url(self.services.create_database())
        with psycopg.connect(self.services.database_url, autocommit=True) as admin:
            if copy_of:
                original = make_url(str(copy_of.database_url)).database
                strategy = "STRATEGY FILE_COPY" if admin.info.server_version >= 150000 else ""
                admin.execute(f"DROP DATABASE {url.database}")
                admin.execute(f"CREATE DATABASE {url.database} TEMPLATE {original} {strategy}")
            address = url.render_as_string(hide_password=False)
            settings = load(database_url=address, bootstrap_servers=self.services.bootstrap_servers)
            migrations.migrate(settings)
            admin.execute("CHECKPOINT")
            os.sync()  # so that no run pays for an earlier one's writes
            yield settings
            admin.execute(f"DROP DATABASE {url.database} WITH (FORCE)")


def sql(settings: Settings, statement: str, *values: object) -> Any:
    """Run a statement by itself, and return the first value of its answer, if it has one."""
    with psycopg.connect(str(settings.database_url), autocommit=True) as connection:
        cursor = connection.execute(statement, values or None)
        return cursor.fetchone()[0] if cursor.description else None


def settle(settings: Settings) -> None:
    """Finish what filling has left to do, so that no run pays for it."""
    sql(settings, "VACUUM ANALYZE")
    sql(settings, "CHECKPOINT")
    os.sync()


@contextmanager
def background(settings: Settings, *arguments: str, **variables: str) -> Iterator[Service]:
    """`outbox ...` for the length of the block. Its log is shown if the block fails."""
    with tempfile.TemporaryDirectory() as folder:
        service = Service(settings, Path(folder, "log"), *arguments, **variables)
        try:
            yield service
        except BaseException:
            print(service.log[-4000:], file=sys.stderr)
            raise
        finally:
            service.terminate()
            service.wait()


def python(settings: Settings, module: str, *arguments: object, **variables: str) -> str:
    """Run a module in a process of its own, and return what it prints."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    env = environment(settings, **variables)
    ended = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=1200)
    require(ended.returncode == 0, f"{module} failed:\n{ended.stdout[-2000:]}{ended.stderr}")
    return ended.stdout


class VoidRun(Exception):
    """A contender did not do the work, so its figure means nothing."""


def require(holds: object, fault: str) -> None:
    if not holds:
        raise VoidRun(fault)
