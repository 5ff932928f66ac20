"""A running consumer's use of Django's connections."""

import pytest
from django.db import connection, connections
from django.test import override_settings

import outbox.django
from outbox import ConfigurationError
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


def test_an_unknown_alias_is_refused_before_anything_runs(databases):
    consumer = outbox.django.Consumer("billing", using="billing")
    consumer.handler("orders")(lambda event: None)
    with project.on(databases[0]), pytest.raises(ConfigurationError, match="It has: default, same"):
        consumer.run()
