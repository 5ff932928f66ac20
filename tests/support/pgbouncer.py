"""PgBouncer in transaction mode unless told otherwise, on loopback."""

import os
import shutil
from contextlib import closing, contextmanager

import psycopg
import pytest
from sqlalchemy import make_url

from outbox.console.sandbox.ports import HOST, reserved_port
from outbox.console.sandbox.process import Process, Workspace
from outbox.console.sandbox.service import wait_until_ready

# Round robin gives each transaction another server connection, so code that leans on a session fails at once.
CONFIGURATION = """\
[databases]
* = host={url.host} port={url.port}

[pgbouncer]
listen_addr = {host}
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users.txt
pool_mode = {mode}
server_round_robin = {round_robin:d}
server_login_retry = 1
max_client_conn = 500
log_connections = 0
log_disconnections = 0
"""


@contextmanager
def pgbouncer(database_url, mode="transaction", round_robin=True):
    """Yield the URL of the same database through the pooler. Skips the test where PgBouncer is not installed."""
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin:/usr/local/sbin")
    if not program:
        pytest.skip("needs PgBouncer, which is not installed")
    url = make_url(database_url)
    user = "nobody" if os.geteuid() == 0 else ""  # it refuses to run as root
    with reserved_port() as port, closing(Workspace("pgbouncer")) as workspace:
        (workspace.path / "pgbouncer.ini").write_text(
            CONFIGURATION.format(url=url, host=HOST, port=port, mode=mode, round_robin=round_robin)
        )
        (workspace.path / "users.txt").write_text(f'"{url.username}" "{url.password}"\n')
        if user:
            for path in (workspace.path, *workspace.path.iterdir()):
                shutil.chown(path, user)
        pooled = url.set(host=HOST, port=port).render_as_string(hide_password=False)
        server = Process("PgBouncer", [program, "pgbouncer.ini"], workspace, user=user)
        try:
            server.start()
            wait_until_ready(
                lambda: psycopg.connect(pooled).close(),
                psycopg.OperationalError,
                check=server.check,
                failure=server.failure,
            )
            yield pooled
        finally:
            server.stop()
