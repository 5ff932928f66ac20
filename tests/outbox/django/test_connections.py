"""A running consumer's use of Django's connections."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from django.db import OperationalError, connection, connections, transaction
from django.test import override_settings

import outbox.django
from outbox import ConfigurationError
from outbox.django.connections import Connections
from tests.consumers.rig import ONCE, distinct_keys
from tests.outbox.django import project
from tests.support.running import running
from tests.support.waiting import wait_until

OURS = "SELECT pid FROM pg_stat_activity WHERE application_name = 'shop' AND datname = current_database()"


def backend():
    return project.execute("SELECT pg_backend_pid()")[0][0]


@pytest.mark.parametrize(
    ("entry", "connections_used"),
    [
        ({"AUTOCOMMIT": False}, 1),
        ({"CONN_MAX_AGE": 1e-6, "CONN_HEALTH_CHECKS": True}, 6),
        ({"OPTIONS": {"pool": {"min_size": 1}, "isolation_level": 4}}, 1),
    ],
    ids=["kept", "too old", "pooled"],
)
def test_connections_are_kept_closed_or_pooled_as_databases_says(rig, entry, connections_used):
    logged, levels = [], set()

    def handler(event):
        project.write(backend())
        levels.add(project.execute("SHOW transaction_isolation")[0][0])
        project.execute("SELECT 1", "same")
        logged.append((len(connection.queries), len(connections["same"].queries)))

    consumer, is_pooled = outbox.django.Consumer(rig.name), "OPTIONS" in entry
    consumer.handler(rig.topic, concurrency=8 if is_pooled else 1, retry=ONCE)(handler)
    rig.send(*distinct_keys(6))
    with project.on(rig.settings.database_url, **entry), override_settings(DEBUG=True), running(consumer):
        assert len(set(rig.wait_for_effects(6))) == connections_used
        if is_pooled:
            wait_until(lambda: connection.pool.get_stats()["pool_available"] == 1)
    assert len(set(logged)) == 1, "the query log grew"
    assert levels == {"serializable" if is_pooled else "read committed"}


@pytest.mark.parametrize("kind", ["handler", "external"])
def test_a_kept_connection_that_has_died_uses_no_attempt_and_is_replaced(rig, kind):
    consumer, entry = outbox.django.Consumer(rig.name, concurrency=1), {"application_name": "shop"}
    getattr(consumer, kind)(rig.topic, retry=ONCE)(lambda event: project.write(event.data))
    with project.on(rig.settings.database_url, CONN_MAX_AGE=None, OPTIONS=entry), running(consumer):
        rig.send("a1")
        rig.wait_for_offset(1)
        assert rig.sql(OURS.replace("pid", "pg_terminate_backend(pid, 30000)"))
        rig.send("a2")
        assert rig.wait_for_effects(2) == ["a1", "a2"]
    assert rig.count("parked") == 0
    if kind == "handler":
        wait_until(lambda: not rig.sql(OURS), what="the consumer to close its connections")


@pytest.mark.parametrize(("kind", "alias"), [("external", "default"), ("handler", "other")])
def test_a_kept_connection_to_a_server_that_only_reads_is_replaced(rig, databases, kind, alias):
    def handler(event):
        if event.data == "a1":
            project.execute("SET default_transaction_read_only = on", alias)
        else:
            with transaction.atomic(alias):  # whose rollback makes Django forget that there was an error
                project.execute("DELETE FROM effects WHERE false", alias)

    consumer, other = outbox.django.Consumer(rig.name, concurrency=1), project.entry(databases[1], CONN_MAX_AGE=None)
    getattr(consumer, kind)(rig.topic, retry=ONCE)(handler)
    rig.send("a1", "a2")
    with project.on(rig.settings.database_url, CONN_MAX_AGE=None, more={"other": other}), running(consumer):
        rig.wait_for_offset(2)
    assert rig.count("parked") == 0


def test_one_dead_connection_has_those_of_all_threads_replaced(databases):
    kept = Connections("default")

    def call():
        with kept.outside_transaction():
            return backend()

    with project.on(databases[0], CONN_MAX_AGE=None), ThreadPoolExecutor(1) as other_thread:
        for pid in (call(), other_thread.submit(call).result()):
            project.execute(f"SELECT pg_terminate_backend({pid}, 30000)", "same")
        with pytest.raises(OperationalError):
            call()
        assert other_thread.submit(call).result()
        other_thread.submit(connections.close_all)


def test_a_connection_that_grew_too_old_while_idle_is_not_used(databases):
    kept = Connections("default")
    with project.on(databases[0], CONN_MAX_AGE=60), closing(kept):
        for call in (kept.outside_transaction, kept.lent):
            with call():
                first, wrapper = backend(), connections["default"]
            wrapper.close_at -= 60
            with call():
                assert backend() != first


def test_a_handlers_connection_has_our_network_timeouts_unless_options_has_its_own(databases):
    kept = Connections("default")
    with project.on(databases[0], OPTIONS={"keepalives_idle": 77}), closing(kept), kept.lent() as wrapper:
        wrapper.ensure_connection()
        given = wrapper.connection.info.get_parameters()
    assert (given["keepalives_idle"], given["tcp_user_timeout"]) == ("77", "20000")


def test_an_unknown_alias_is_refused_before_anything_runs(databases):
    consumer = outbox.django.Consumer("billing", using="billing")
    consumer.handler("orders")(lambda event: None)
    with project.on(databases[0]), pytest.raises(ConfigurationError, match="It has: default, same"):
        consumer.run()
