"""Test suites empty every table between tests, the outbox's among them."""

import pytest

from outbox import migrations
from outbox.migrations import catalog
from outbox.relay import Relay
from tests.consumers.rig import write
from tests.migrations.installing import install
from tests.support.running import running

TABLES = "SELECT format('outbox.%I', tablename) FROM pg_tables WHERE schemaname = 'outbox'"
INSTALLED = "SELECT name FROM outbox.migrations ORDER BY version"
NAMES = [each.name for each in catalog.migrations()]


@pytest.fixture
def settings(empty_settings):
    return empty_settings


def empty(sql, but=None):
    sql(f"TRUNCATE {', '.join(name for (name,) in sql(TABLES) if name != but)} RESTART IDENTITY CASCADE")


@pytest.mark.parametrize("version", range(1, catalog.newest() + 1))
@pytest.mark.parametrize("way", ["migrate", "install"])
@pytest.mark.parametrize("version_table", ["kept", "emptied", "dropped"])
def test_a_migration_goes_on_from_the_version_that_is_installed(settings, sql, version, way, version_table):
    install(settings, version)
    empty(sql, but="outbox.migrations" if version_table == "kept" else None)
    if version_table == "dropped":
        sql("DROP TABLE outbox.migrations")
    if way == "migrate":
        assert migrations.migrate(settings) == NAMES[version:]
    else:
        install(settings, catalog.newest())
    assert [name for (name,) in sql(INSTALLED)] == NAMES
    migrations.check(lambda query: sql(query)[0][0], settings)


def test_the_relay_and_a_consumer_work_with_no_migration_at_all(settings, rig, ledger):
    """The consumer has lost its position along with its effects, as in a restore, so it reads its topic again."""
    migrations.migrate(settings)
    for count, name in enumerate(["before", "after"], 1):
        consumer = rig.consumer()
        consumer.handler(rig.topic)(lambda event, session: write(session, event.data))
        ledger.record(rig.topic, "a", name)
        with running(Relay(settings)), running(consumer):
            rig.wait_for_offset(count)
        assert rig.effects() == ["before", "after"][:count]
        empty(rig.sql)
        rig.sql("TRUNCATE effects")
