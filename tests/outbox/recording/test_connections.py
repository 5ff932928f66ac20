"""`record` behaves as any other statement on the application's connection does."""

import asyncio
from contextlib import ExitStack, closing

import pytest
from sqlalchemy.exc import InvalidRequestError, OperationalError

import outbox
from tests.outbox.recording.writers import Writer
from tests.support.pgbouncer import pgbouncer

pytestmark = pytest.mark.sqlalchemy
on_a_connection = pytest.mark.parametrize("kind", ["Connection-psycopg"])


@pytest.mark.parametrize("kind", ["AsyncConnection-psycopg"])
def test_an_event_that_waits_behind_another_tasks_rollback_does_not_commit_by_itself(writer, queued):
    """As when one branch of a gather() fails, and the block around it rolls back while another goes on."""

    async def branch():
        await writer.target.exec_driver_sql("SELECT pg_sleep(0.01)")
        await outbox.arecord(writer.target, "orders", 1)

    async def both():
        await asyncio.gather(branch(), writer.target.rollback())

    writer.execute("SELECT 1")
    writer.finish(both())
    assert queued() == []


@on_a_connection
@pytest.mark.parametrize("block", ["begin", "begin_nested"])
def test_a_block_whose_transaction_has_ended_refuses_an_event(writer, block):
    with getattr(writer.target, block)() as transaction:
        transaction.rollback()
        with pytest.raises(InvalidRequestError, match="closed transaction"):
            writer.record("orders", 1)


def test_it_works_behind_pgbouncer(settings, queued):
    with pgbouncer(settings.database_url) as url, ExitStack() as stack:
        options = {"connect_args": {"prepare_threshold": None}}
        writers = [stack.enter_context(closing(Writer("Connection-psycopg", url, **options))) for _ in range(3)]
        ids = []
        for writer in writers * 8:
            ids.append(writer.record("orders", 1))
            writer.commit()
    assert queued() == ids


@on_a_connection
def test_text_is_right_in_another_client_encoding(writer, queued):
    writer.execute("SET client_encoding = 'LATIN1'")
    writer.record("orders", 1, type="créé")
    writer.commit()
    assert queued("type") == ["créé"]


@on_a_connection
def test_it_works_in_the_applications_pipeline(writer, queued):
    with writer.target.connection.dbapi_connection.pipeline():
        event_id = writer.record("orders", 1)
    writer.commit()
    assert queued() == [event_id]


@pytest.mark.parametrize("kind", ["Session-psycopg", "AsyncSession-psycopg"])
def test_a_session_records_again_after_losing_its_connection(writer, sql, queued):
    sql("SELECT pg_terminate_backend(%s, 30000)", writer.execute("SELECT pg_backend_pid()").scalar())
    with pytest.raises(OperationalError):
        writer.record("orders", 1)
    writer.rollback()
    event_id = writer.record("orders", 2)
    writer.commit()
    assert queued() == [event_id]
