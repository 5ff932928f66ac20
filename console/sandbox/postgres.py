"""A throwaway PostgreSQL, run from the machine's own binaries."""

import os
import re
import secrets
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from signal import SIGINT, SIGQUIT

import psycopg
from psycopg import sql
from sqlalchemy.engine import make_url

from outbox.console.sandbox.ports import HOST, reserved_port
from outbox.console.sandbox.process import Process, Workspace
from outbox.console.sandbox.service import START_SECONDS, Service, wait_until_ready
from outbox.errors import OutboxError

ROLE = "sandbox"  # under the schema's name, the default search_path would put its tables among ours
DEFAULT_SETTINGS = {"max_connections": "200"}
INSTALL_PATTERNS = (
    "usr/lib/postgresql/*/bin",
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
    "home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
)


class Postgres(Service):
    """A PostgreSQL server on loopback, with one superuser whose password is random."""

    def __init__(self) -> None:
        super().__init__()
        self._password = secrets.token_hex(16)
        self.port = self._resources.enter_context(reserved_port())
        self.url = f"postgresql://{ROLE}:{self._password}@{HOST}:{self.port}/postgres"

    def create_database(self, name: str | None = None) -> str:
        """Create an empty database, with a random name by default, and return its URL."""
        name = name or f"sandbox_{secrets.token_hex(6)}"
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))
        return make_url(self.url).set(database=name).render_as_string(hide_password=False)

    def _probe(self) -> None:
        psycopg.connect(self.url, connect_timeout=5).close()


class LocalPostgres(Postgres):
    """PostgreSQL as a child process. `settings` are server parameters, as in postgresql.conf."""

    def __init__(self, settings: Mapping[str, str] | None = None) -> None:
        self.bin_dir = find_bin_dir()
        super().__init__()
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else ""
        self._workspace = Workspace("postgres")
        self._resources.callback(self._workspace.close)
        self._data = self._workspace.path / "data"
        command = [str(self.bin_dir / "postgres"), "-D", str(self._data), *self._options(settings or {})]
        self._server = Process("PostgreSQL", command, self._workspace, abort=SIGQUIT, user=self._user)
        self._resources.callback(self._server.stop)

    def start(self) -> None:
        if not self._data.exists():
            self._initialize()
        self._server.start()
        wait_until_ready(self._probe, psycopg.OperationalError, check=self.check, failure=self._server.failure)

    def stop(self, kill: bool = False) -> None:
        """Do a fast shutdown, or with `kill` an immediate one, after which crash recovery runs."""
        self._server.stop(SIGQUIT if kill else SIGINT)

    def check(self) -> None:
        self._server.check()

    def _options(self, settings: Mapping[str, str]) -> list[str]:
        address = {"listen_addresses": HOST, "port": str(self.port), "unix_socket_directories": ""}
        return [f"--{name}={value}" for name, value in {**DEFAULT_SETTINGS, **settings, **address}.items()]

    def _initialize(self) -> None:
        password_file = self._workspace.path / "password"
        password_file.touch(mode=0o600)
        password_file.write_text(self._password)
        self._data.mkdir(mode=0o700)
        if self._user:
            shutil.chown(password_file, self._user)
            shutil.chown(self._data, self._user)
            self._workspace.path.chmod(0o711)
        command = [str(self.bin_dir / "initdb"), f"--pgdata={self._data}", "--encoding=UTF8", "--locale=C", "--no-sync"]
        login = [f"--username={ROLE}", f"--pwfile={password_file}", "--auth=scram-sha-256"]
        Process("initdb", command + login, self._workspace, abort=SIGQUIT, user=self._user).run(START_SECONDS)


def find_bin_dir() -> Path:
    for folder in _candidate_bin_dirs():
        if (folder / "initdb").exists() and (folder / "postgres").exists():
            return folder
    raise OutboxError(
        "PostgreSQL's server programs (initdb and postgres) were not found. Install them, for example with "
        "`apt-get install postgresql`, `dnf install postgresql-server` or `brew install postgresql@17`."
    )


def _candidate_bin_dirs() -> Iterator[Path]:
    if initdb := shutil.which("initdb"):
        yield Path(initdb).resolve().parent
    if pg_config := shutil.which("pg_config"):
        yield Path(subprocess.run([pg_config, "--bindir"], capture_output=True, text=True).stdout.strip())
    for pattern in INSTALL_PATTERNS:
        yield from sorted(Path("/").glob(pattern), key=_version, reverse=True)


def _version(bin_dir: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", bin_dir.parent.name)]
