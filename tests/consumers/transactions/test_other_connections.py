"""A handler's other connections to its database read and lock, but do not write."""

import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from sqlalchemy import exc, insert, text
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

from outbox.consumers.transactions.sql_text import Effect as Kind
from outbox.consumers.transactions.sql_text import effect_of
from outbox.errors import TransactionError
from tests.consumers.rig import write
from tests.consumers.transactions.test_one_effect import Effect

pytestmark = pytest.mark.sqlalchemy


def on(engine, statement="INSERT INTO effects (name) VALUES ('apart')", values=None):
    with engine.begin() as connection:
        result = connection.execute(text(statement) if isinstance(statement, str) else statement, values)
        return result.scalar() if result.returns_rows else None


def autocommit(engine):
    return engine.execution_options(isolation_level="AUTOCOMMIT")


def with_a_session(engine):
    with Session(engine) as session, session.begin():
        session.add(Effect(name="apart"))


def in_a_thread(app):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(contextvars.copy_context().run, with_a_session, app.engine).result()


async def asynchronously(app):
    engine = create_async_engine(app.engine.url.set(drivername="postgresql+asyncpg"))
    try:
        async with engine.begin() as connection:
            await connection.execute(text("SELECT add_effect('apart')"))
    finally:
        await engine.dispose()


WAYS = {
    "begin": lambda app: on(app.engine),
    "autocommit": lambda app: on(autocommit(app.engine)),
    "autocommit session": lambda app: with_a_session(autocommit(app.engine)),
    "another engine": lambda app: on(app.new_engine()),
    "another engine's session": lambda app: with_a_session(app.new_engine()),
    "many rows": lambda app: on(app.engine, insert(Effect), [{"name": "x"}, {"name": "y"}]),
    "function": lambda app: on(app.engine, "SELECT add_effect('apart')"),
    "function in autocommit": lambda app: on(autocommit(app.new_engine()), "SELECT \"add_effect\"('apart')"),
    "thread": in_a_thread,
    "async engine": lambda app: asyncio.run(asynchronously(app)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_write_is_refused_and_fails_the_attempt_even_if_the_error_is_swallowed(app, way):
    def handle(event, session):
        write(session, "handler")
        with suppress(TransactionError):
            WAYS[way](app)

    (error,) = app.handle(handle)
    assert "with outbox.consumers.independent():" in str(error)
    assert app.effects() == []


def test_a_write_is_refused_after_an_error_has_aborted_the_handlers_transaction(app):
    def handle(event, session):
        with suppress(exc.DataError):
            session.execute(text("SELECT 1 / 0"))
        on(app.new_engine())

    (error,) = app.handle(handle)
    assert ("independent()" in str(error), app.effects()) == (True, [])


def test_reads_and_locks_are_as_outside_a_handler(app):
    on(app.engine, "INSERT INTO effects (name) VALUES ('committed')")
    seen = []

    def handle(event, session):
        write(session, "uncommitted")
        for engine in (app.engine, autocommit(app.engine), app.new_engine()):
            with engine.connect() as connection:
                queries = ["only_reads()", "count(*) FROM effects", "name FROM effects FOR UPDATE"]
                queries.append("pg_try_advisory_xact_lock(7)")
                seen.append([connection.scalar(text(f"SELECT {query}")) for query in queries])

    assert (app.handle(handle), seen) == ([], [[7, 1, "committed", True]] * 3)


def test_another_database_and_code_after_the_handler_are_untouched(app, databases):
    other, contexts = app.new_engine(databases[1]), []
    on(other, "DELETE FROM effects")

    def handle(event, session):
        on(other)
        with_a_session(other)
        contexts.append(contextvars.copy_context())
        raise TimeoutError

    assert [type(error) for error in app.handle(handle)] == [TimeoutError]
    contexts[0].run(on, app.engine)
    assert (on(other, "SELECT count(*) FROM effects"), app.effects()) == (2, ["apart"])


KINDS = {
    "/* why */ update t SET n = 1": Kind.WRITE,
    "SELECT 1; DELETE FROM t": Kind.WRITE,
    "WITH gone AS (DELETE FROM t RETURNING n) SELECT * FROM gone": Kind.WRITE,
    'WITH one AS (SELECT 1) UPDATE "t" SET n = 1': Kind.WRITE,
    "WITH one AS (SELECT 1) MERGE INTO t USING one ON true WHEN MATCHED THEN DELETE": Kind.WRITE,
    "SELECT * INTO copy FROM t": Kind.WRITE,
    "EXPLAIN ANALYZE DELETE FROM t": Kind.WRITE,
    "COPY t FROM STDIN": Kind.WRITE,
    "CALL settle()": Kind.WRITE,
    "DO $$ BEGIN END $$": Kind.WRITE,
    "TRUNCATE t": Kind.WRITE,
    "SELECT pg_notify('a', 'b')": Kind.WRITE,
    "SAVEPOINT a": Kind.CONTROL,
    "SELECT n FROM t FOR NO KEY UPDATE": Kind.STATE,
    "LOCK t": Kind.STATE,
    "set local role app": Kind.STATE,
    "(SELECT 1) UNION (SELECT 2);": Kind.NONE,
    "SELECT t.update, t.delete, '; DELETE', \"into\" FROM t -- INSERT INTO": Kind.NONE,
    "COPY (SELECT 1) TO STDOUT": Kind.NONE,
    "EXPLAIN SELECT 1": Kind.NONE,
}


def test_writes_are_told_from_reads_and_locks():
    assert {sql: effect_of(sql) for sql in KINDS} == KINDS
