"""Whether PostgreSQL answers, what stands in front of it, and whether it keeps what it has committed."""

import psycopg

from outbox.console.doctor.findings import Finding, Findings, failure, ok, warning
from outbox.console.doctor.installation import Installation
from outbox.db import database
from outbox.db.connection import DatabaseConnection
from outbox.errors import ConfigurationError

OLDEST_VERSION = 14

# A failed connection has no SQLSTATE, so its cause is told by a part of its message.
_CONNECTION_FIXES = {
    "authentication failed": "Correct the user and password in database_url.",
    "no password supplied": "Add the password to database_url.",
    "pg_hba.conf": "Allow this host and role in pg_hba.conf, or correct sslmode in database_url.",
    "does not exist": "Correct the name in database_url.",
    "read-only": "Point database_url at the primary, and make sure that default_transaction_read_only is off.",
    "permission denied": "Grant the role CONNECT on the database.",
    "too many": "Free some connections, or raise the limit that the message names.",
}
_BACKEND = "SELECT pg_backend_pid()"
_SETTINGS = """
SELECT name, setting, source, quote_ident(current_database()) AS database, quote_ident(session_user) AS role
FROM pg_settings WHERE name IN ('fsync', 'full_page_writes', 'synchronous_commit', 'synchronous_standby_names')"""
# Counts the physical standbys. Any role sees the rows of pg_stat_replication but not their states, so logical senders
# and base backups have to be told by their slot and their name.
_STANDBYS = """
SELECT count(*) FROM pg_stat_replication AS sender
WHERE application_name <> 'pg_basebackup'
  AND NOT EXISTS (SELECT FROM pg_replication_slots WHERE active_pid = sender.pid AND slot_type = 'logical')"""
# Neon runs with fsync off. Its commits are durable all the same, because its storage service has their WAL first.
_IS_NEON = "SELECT coalesce(current_setting('neon.timeline_id', true), '') <> ''"
_RELOAD = "SELECT pg_reload_conf();"
_SCOPES = {
    "database": "DATABASE {0.database}",
    "user": "ROLE {0.role}",
    "database user": "ROLE {0.role} IN DATABASE {0.database}",
}


def connection(installation: Installation) -> Findings:
    if error := installation.postgres.exception():
        yield _refusal(error)
        return
    version = installation.database.driver.info.server_version // 10_000
    if version < OLDEST_VERSION:
        yield failure(f"PostgreSQL {version} is too old.", f"Upgrade to {OLDEST_VERSION} or later.")
    try:
        (me,) = installation.database.rows("SELECT current_user AS role, current_database() AS database")
        yield ok(f"PostgreSQL {version} answers, as {me.role} in {me.database}.")
    except psycopg.OperationalError as lost:  # a pooler can accept a login while its server is down
        yield _refusal(lost)


def _refusal(error: BaseException) -> Finding:
    reason = database.describe(error)
    if isinstance(error, ConfigurationError):
        return failure("database_url is missing or wrong.", reason)
    fixes = (fix for sign, fix in _CONNECTION_FIXES.items() if sign in reason)
    otherwise = "Start PostgreSQL, or correct the host and port in database_url."
    return failure(f"Cannot use PostgreSQL: {reason}", next(fixes, otherwise))


def pooler(installation: Installation) -> Findings:
    """A pooler makes up the process id that it gives at login, so then it differs from pg_backend_pid()."""
    if installation.database.scalar(_BACKEND) == installation.database.driver.info.backend_pid:
        yield ok("The connection is direct.")
        return
    with DatabaseConnection.read_only(installation.settings, installation.timeout) as other:
        if installation.database.keeps_its_session(other):
            yield ok("A pooler or proxy is in the way, and gives each client a session of its own.")
        elif not _allows_transactions(other):
            yield failure("A pooler in statement mode refuses transactions.", "Set pool_mode = transaction.")
        elif installation.role in (None, "relay"):
            yield warning(
                "A pooler in transaction mode is in the way. Everything works, but a relay behind it hears no "
                "notifications, and polls up to 50 ms apart.",
                "For the least delay, give the relay a database_url that goes straight to PostgreSQL.",
            )
        else:
            yield ok(f"A pooler in transaction mode is in the way, which suits the {installation.role}.")


def _allows_transactions(reader: DatabaseConnection) -> bool:
    try:
        with reader.driver.transaction():
            return reader.driver.execute("SELECT true").fetchone() is not None
    except psycopg.OperationalError as error:
        if "statement pooling" not in str(error):
            raise
        return False


def durability(installation: Installation) -> Findings:
    found = {row.name: row for row in installation.database.rows(_SETTINGS)}
    commit, waited_for = found["synchronous_commit"], found["synchronous_standby_names"].setting
    standbys = installation.database.scalar(_STANDBYS)
    has_own_disk = not installation.database.scalar(_IS_NEON)
    if has_own_disk and found["fsync"].setting == "off":
        problem = "fsync is off: a power cut can lose or corrupt committed events and effects."
        yield failure(problem, "Turn it on.", "ALTER SYSTEM SET fsync = on;", _RELOAD)
    if has_own_disk and found["full_page_writes"].setting == "off":
        problem = "full_page_writes is off: a power cut can corrupt the tables."
        fix = "Turn it on, unless the storage never writes part of a page."
        yield warning(problem, fix, "ALTER SYSTEM SET full_page_writes = on;", _RELOAD)
    if commit.setting == "off" or (commit.setting == "local" and waited_for):
        mishap = "a crash" if commit.setting == "off" else "a failover"
        problem = f"synchronous_commit is {commit.setting}: {mishap} can lose the last commits, with their events."
        scope = _SCOPES.get(commit.source, "SYSTEM").format(commit)
        commands = [f"ALTER {scope} SET synchronous_commit = on;", *[_RELOAD] * (scope == "SYSTEM")]
        yield warning(problem, "Turn it on, here and in any connection options.", *commands)
    if standbys and not waited_for:
        yield warning(
            "No standby is synchronous: a failover can lose events and effects that Kafka has already seen.",
            "Make commits wait for a standby. They then stop while none is connected, so run two.",
            "ALTER SYSTEM SET synchronous_standby_names = 'ANY 1 (*)';",
            _RELOAD,
        )
    yield ok("Commits wait for the disk" + (" and for a standby." if waited_for else ". No standby is connected."))
