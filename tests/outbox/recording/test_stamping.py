"""The trigger that queues an event at COMMIT."""

import secrets
import subprocess

import psycopg
import pytest

import outbox
from outbox import Message, migrations


def test_events_queue_in_commit_order_and_within_a_transaction_in_call_order(settings, queued):
    with psycopg.connect(settings.database_url) as slow, psycopg.connect(settings.database_url) as quick:
        late = [outbox.record(slow, "orders", 1, key=1)]
        early = [outbox.record(quick, "orders", 2, key=1)]
        late += outbox.record_many(slow, [Message("orders", n, key=1) for n in range(50)])
        early.append(outbox.record(quick, "orders", 3, key=1))
        quick.commit()
        slow.commit()
    assert queued() == early + late


def test_a_session_that_acts_as_a_replica_still_queues_its_events(settings, queued):
    with psycopg.connect(settings.database_url) as connection:
        connection.execute("SET session_replication_role = replica")
        event_id = outbox.record(connection, "orders", 1)
    assert queued() == [event_id]


def test_a_role_that_may_only_insert_can_record_and_cannot_read(settings, queued, sql):
    role = f"app_{secrets.token_hex(4)}"
    sql(f"CREATE ROLE {role}; GRANT USAGE ON SCHEMA outbox TO {role}; GRANT INSERT ON outbox.events TO {role}")
    with psycopg.connect(settings.database_url, options=f"-c role={role}") as connection:
        ids = [outbox.record(connection, "orders", 1), *outbox.record_many(connection, [Message("orders", 2)] * 2)]
        connection.commit()
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            connection.execute("SELECT FROM outbox.events")
    assert queued() == ids


def test_plain_sql_can_record(queued, sql):
    insert = "INSERT INTO outbox.events (id, topic, type, source) VALUES (gen_random_uuid(), 'a', 'b', 'c')"
    [(event_id,)] = sql(insert + " RETURNING id")
    assert queued() == [event_id]


@pytest.mark.parametrize("form", [[], ["--inserts"]], ids=["copy", "inserts"])
def test_a_data_only_restore_queues_only_what_was_pending(settings, queued, sql, services, programs, form):
    with psycopg.connect(settings.database_url) as connection:
        sent, waiting = outbox.record_many(connection, [Message("orders", 1)] * 2)
    sql("DELETE FROM outbox.pending WHERE event_id = %s", sent)
    flags = ["--data-only", "--schema=outbox", "--exclude-table=outbox.migrations", *form]
    dump = subprocess.check_output([programs / "pg_dump", *flags, settings.database_url])

    copy = outbox.configure(database_url=services.create_database())
    migrations.migrate(copy)
    restore = [programs / "psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", copy.database_url]
    subprocess.run(restore, input=dump, check=True, capture_output=True)
    with psycopg.connect(copy.database_url) as connection:
        newer = outbox.record(connection, "orders", 2)
        connection.commit()
        pending = connection.execute("SELECT event_id FROM outbox.pending ORDER BY stamp").fetchall()
        assert pending == [(waiting,), (newer,)]
        assert connection.execute("SELECT count(*) FROM outbox.events").fetchone() == (3,)
