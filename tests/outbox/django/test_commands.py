"""`manage.py migrate` and `manage.py outbox`."""

import json
import secrets
from importlib import import_module
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from django.db.migrations.loader import MigrationLoader
from django.test import override_settings

import outbox
from outbox import SchemaError, migrations, settings
from outbox.consumers import dead_letters
from outbox.db import database
from outbox.migrations import catalog
from tests.outbox.django import project


def manage(*arguments, **options):
    call_command(*arguments, stdout=(printed := StringIO()), **options)
    return printed.getvalue()


def check(using="default"):
    migrations.check(lambda query: project.execute(query, using)[0][0], settings.current())


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_migrate_installs_the_schema_and_going_back_keeps_it(empty_settings, driver):
    outbox.configure(schema="our events")
    lite = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    with project.on(empty_settings.database_url, driver, more={"lite": lite}):
        assert 'CREATE TABLE "our events".events' in manage("sqlmigrate", "outbox", "0001")
        with pytest.raises(SchemaError, match="not installed"):
            check()
        manage("migrate")
        manage("migrate", "outbox", "zero")
        check()
        manage("migrate")
        manage("migrate", database="lite")
        assert "No changes" in manage("makemigrations", "outbox", check_changes=True, dry_run=True)


def test_the_last_migration_is_pinned_to_the_newest_version(databases):
    with project.on(databases[0]):
        [(_, name)] = MigrationLoader(None).graph.leaf_nodes("outbox")
    [operation] = import_module(f"outbox.django.migrations.{name}").Migration.operations
    assert operation.version == catalog.newest(), "add a Django migration for the new version"


class Nowhere:
    def allow_migrate(self, db, app_label, **hints):
        return app_label != "outbox"


def test_a_suite_without_migrations_gets_the_schema_unless_a_router_forbids_it(empty_settings):
    with project.on(empty_settings.database_url), override_settings(MIGRATION_MODULES={"outbox": None}):
        with override_settings(DATABASE_ROUTERS=[Nowhere()]):
            manage("migrate", run_syncdb=True)
        with pytest.raises(SchemaError):
            check()
        manage("migrate", run_syncdb=True)
        check()


def test_the_command_takes_its_database_from_django_and_keeps_the_projects_settings(
    empty_settings, databases, monkeypatch, capsys
):
    monkeypatch.setattr("outbox.console.options.start_logging", lambda settings: None)
    monkeypatch.setenv("OUTBOX_DATABASE_URL", databases[0])
    before = outbox.configure(schema="events")
    with project.on(databases[0], more={"new": project.entry(empty_settings.database_url)}):
        with pytest.raises(SystemExit, match="is not installed"):
            call_command("outbox", "dead", "list")
        call_command("outbox", "--database", "new", "migrate")
        check("new")
        capsys.readouterr()
        call_command("outbox", "--database", "new", "schedules", "--json")
        assert json.loads(capsys.readouterr().out) == []
        with pytest.raises(SystemExit, match="DATABASES has no 'typo'"):
            call_command("outbox", "--database", "typo", "migrate")
        with pytest.raises(CommandError, match="Run `outbox demo`"):
            call_command("outbox", "demo")
    assert settings.current() is before


def test_our_own_connections_use_djangos_parameters_and_role(databases):
    role = f"the shop's {secrets.token_hex(4)}"
    with project.on(databases[0]):
        project.execute(f'CREATE ROLE "{role}"')
        assert list(dead_letters.find(consumer="nobody")) == []
    options = {"assume_role": role, "options": "-c work_mem=5MB", "prepare_threshold": 3, "pool": True}
    with project.on(databases[0], OPTIONS=options), database.connect(settings.current()) as ours:
        assert ours.execute("SELECT current_user, current_setting('work_mem')").fetchone() == (role, "5MB")
        assert connection.connection is None
