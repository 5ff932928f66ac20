"""Each pytest process has its own PostgreSQL and Kafka, so a test may restart them if it leaves them running."""

import os
import secrets
from contextlib import contextmanager, suppress

import psycopg
import pytest
from hypothesis import settings as hypothesis_settings
from sqlalchemy import create_engine, make_url

import outbox
from outbox import migrations
from outbox.console.sandbox import sandbox
from outbox.console.sandbox.postgres import find_bin_dir
from outbox.settings import load
from tests.consumers.rig import Rig
from tests.relay.ledger import Ledger
from tests.support.operating import Port
from tests.support.running import Service
from tests.support.topics import Topics

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OUTBOX_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("outbox.settings._current", None)
    monkeypatch.setattr("outbox.settings._headers", None)


@pytest.fixture(scope="session")
def services():
    with sandbox(brief=True) as started:
        yield started


@pytest.fixture(scope="session")
def template(services):
    """The name of a database with the outbox tables. To copy it takes a sixth of the time of a migration."""
    url = services.create_database()
    migrations.migrate(load(database_url=url))
    return make_url(url).database


@contextmanager
def new_database(services, template):
    name = f"test_{secrets.token_hex(6)}"
    with psycopg.connect(services.database_url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
    url = make_url(services.database_url).set(database=name).render_as_string(hide_password=False)
    yield outbox.configure(database_url=url, bootstrap_servers=services.bootstrap_servers)
    # Hundreds of them would keep autovacuum busy, and slow each restart. Another role's session may prevent this.
    with suppress(psycopg.Error), psycopg.connect(services.database_url, autocommit=True) as admin:
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def empty_settings(request, services, no_outside_settings):
    """This process's settings, for a new database. It has outbox tables only under this file's `settings`."""
    original = request.getfixturevalue("template") if "template" in request.fixturenames else "template1"
    with new_database(services, original) as settings:
        yield settings


@pytest.fixture
def settings(empty_settings, template):
    migrations.migrate(empty_settings)  # which has nothing to do, unless a test has asked for this fixture late
    return empty_settings


@pytest.fixture
def engine(settings):
    """The application's engine."""
    engine = create_engine(make_url(settings.database_url).set(drivername="postgresql+psycopg"), pool_pre_ping=True)
    yield engine
    engine.dispose()


@pytest.fixture
def sql(settings):
    """Run a statement and return its rows. It connects each time, so it outlives a restart."""

    def run(statement, *parameters):
        with psycopg.connect(settings.database_url, autocommit=True) as connection:
            cursor = connection.execute(statement, parameters or None)
            return cursor.fetchall() if cursor.description else None

    return run


@pytest.fixture
def kafka(services):
    """The real broker, which a test may stop and start."""
    if services.broker != "kafka":
        pytest.skip("needs a real broker, and this machine has only the mock")
    return services.kafka


@pytest.fixture
def topics(kafka):
    return Topics(kafka.bootstrap_servers)


@pytest.fixture
def ledger(settings):
    return Ledger(settings)


@pytest.fixture
def rig(settings, topics, sql):
    return Rig(settings, topics, sql)


@pytest.fixture
def spawn(settings, tmp_path):
    """Start `outbox ...` in the background. Its log is shown if the test fails."""
    started = []

    def start(*arguments, settings=settings, **environment):
        started.append(Service(settings, tmp_path / f"process-{len(started)}.log", *arguments, **environment))
        return started[-1]

    yield start
    for process in started:
        process.end()
        print(f"--- outbox {' '.join(process.args[3:])}\n{process.log[-6000:]}")


@pytest.fixture
def port():
    with Port.reserved() as port:
        yield port


@pytest.fixture(scope="session")
def programs():
    """The folder of psql and pg_dump."""
    return find_bin_dir()
