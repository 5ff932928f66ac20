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

# Not "outbox": the default search_path starts with the role's name, so a user's tables would land in our schema.
ROLE = "sandbox"
BIN_VARIABLE = "SANDBOX_POSTGRES_BIN"
DEFAULT_SETTINGS = {"max_connections": "200"}
# On macOS, PostgreSQL refuses to start if it has to look its locale up, because the system does that on another thread.
IN_C_LOCALE = ("/usr/bin/env", "LC_ALL=C")
INSTALL_PATTERNS = (
    "usr/lib/postgresql/*/bin",
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
    "home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
)


class Postgres(Service):
    """A PostgreSQL server on loopback, with one superuser whose password is random."""

    def __init__(self, password: str | None = None) -> None:
        super().__init__()
        self._password = password or secrets.token_hex(16)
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
    """PostgreSQL as a child process. `settings` are server parameters, as in postgresql.conf.

    `bin_dir` is the folder of `initdb` and `postgres`. With `replica_of`, it starts as that server's streaming replica.
    """

    def __init__(
        self,
        settings: Mapping[str, str] | None = None,
        *,
        bin_dir: str | Path | None = None,
        replica_of: "LocalPostgres | None" = None,
    ) -> None:
        self.bin_dir: Path = replica_of.bin_dir if replica_of else find_bin_dir(bin_dir)
        super().__init__(replica_of._password if replica_of else None)
        self._primary = replica_of
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else ""
        self._workspace = Workspace("postgres")
        self._resources.callback(self._workspace.close)
        self._data = self._workspace.path / "data"
        command = [*IN_C_LOCALE, str(self.bin_dir / "postgres"), "-D", str(self._data), *self._options(settings or {})]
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

    def promote(self) -> None:
        """Make a replica a primary, and return once it accepts writes."""
        with psycopg.connect(self.url, autocommit=True) as connection:
            if connection.execute("SELECT pg_promote(true, %s::int)", [START_SECONDS]).fetchone() != (True,):
                raise self._server.failure(f"was not promoted after {START_SECONDS} s")

    def _options(self, settings: Mapping[str, str]) -> list[str]:
        address = {"listen_addresses": HOST, "port": str(self.port), "unix_socket_directories": ""}
        return [f"--{name}={value}" for name, value in {**DEFAULT_SETTINGS, **settings, **address}.items()]

    def _initialize(self) -> None:
        password_file = self._workspace.path / "password"
        password_file.touch(mode=0o600)
        password_file.write_text(f"*:*:*:*:{self._password}" if self._primary else self._password)
        self._data.mkdir(mode=0o700)
        if self._user:
            shutil.chown(password_file, self._user)
            shutil.chown(self._data, self._user)
            self._workspace.path.chmod(0o711)
        if self._primary:
            source = f"host={HOST} port={self._primary.port} user={ROLE} passfile='{password_file}'"
            self._create("pg_basebackup", f"--dbname={source}", "--write-recovery-conf", "--checkpoint=fast")
        else:
            login = [f"--username={ROLE}", f"--pwfile={password_file}", "--auth=scram-sha-256"]
            self._create("initdb", "--encoding=UTF8", "--locale=C", *login)

    def _create(self, program: str, *arguments: str) -> None:
        command = [str(self.bin_dir / program), f"--pgdata={self._data}", "--no-sync", *arguments]
        Process(program, command, self._workspace, abort=SIGQUIT, user=self._user).run(START_SECONDS)


def chosen_bin_dir(given: str | Path | None = None) -> str | Path | None:
    return given or os.environ.get(BIN_VARIABLE)


def find_bin_dir(given: str | Path | None = None) -> Path:
    """A folder that was asked for is never passed over, or a run meant for one version could test another."""
    chosen = chosen_bin_dir(given)
    for folder in [Path(chosen).expanduser().resolve()] if chosen else _candidate_bin_dirs():
        if (folder / "initdb").exists() and (folder / "postgres").exists():
            return folder
    if chosen:
        raise OutboxError(
            f"{chosen} does not hold PostgreSQL's initdb and postgres. "
            f"Name the folder that does, such as /usr/lib/postgresql/14/bin{'' if given else f', in {BIN_VARIABLE}'}."
        )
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
