"""The files of docs/recipes.md, run under the real servers and workers."""

import asyncio
import gc
import os
import re
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import httpx
import psycopg
import pytest
from sqlalchemy import create_engine, event, make_url
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

import outbox
from outbox import ConfigurationError
from outbox.classes import declarations
from outbox.console.sandbox.ports import reserved_port
from outbox.consumers.flask import flask_sessions
from outbox.relay import Relay
from outbox.testing import watch
from tests.consumers.rig import ONCE, write
from tests.docs.pages import files_in, page
from tests.support.running import environment, running
from tests.support.waiting import wait_until

TABLES = """
CREATE TABLE orders (id serial PRIMARY KEY, total integer CHECK (total > 0), backend integer DEFAULT pg_backend_pid());
CREATE TABLE invoices (id serial PRIMARY KEY, order_id integer, total integer)"""
QUEUED = "SELECT convert_from(key, 'UTF8') FROM outbox.pending JOIN outbox.events ON id = event_id"
WAITING = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
# An application that has used its pool, and drawn an id, by the time that it forks.
WARM_UP = "\nwith app.app_context():\n    place_order(1000)\n"
CELERY_CONFIG = """
broker_url = "filesystem://"
broker_transport_options = {"data_folder_in": "queue", "data_folder_out": "sent", "polling_interval": 0.05}
worker_enable_remote_control = False
worker_prefetch_multiplier = 0
"""
FRONT_END = ("--bind", "127.0.0.1:{port}", "--no-control-socket")


def url_for(settings, driver="psycopg"):
    return make_url(settings.database_url).set(drivername=f"postgresql+{driver}").render_as_string(False)


@pytest.fixture
def folder(settings, sql, tmp_path, monkeypatch):
    sql(TABLES)
    for name, code in files_in("recipes.md").items():
        (tmp_path / name).write_text(code)
    monkeypatch.setenv("DATABASE_URL", url_for(settings))
    return tmp_path


@pytest.fixture
def store(folder, monkeypatch):
    """The Flask application, in this process."""
    monkeypatch.syspath_prepend(folder)
    import store

    yield store
    del sys.modules["store"]
    with store.app.app_context():
        store.db.engine.dispose()


@pytest.fixture
def start(folder, settings):
    """Run `python -m ...` in the folder until the test ends."""

    def end(process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def run(*command):
        arguments = [sys.executable, "-m", *command]
        stack.callback(end, subprocess.Popen(arguments, cwd=folder, env=environment(settings), start_new_session=True))

    with ExitStack() as stack:
        yield run


@pytest.fixture
def serve(start):
    """Start a web server, and return a function that places an order and gives the answer's status."""

    def answers():
        with suppress(httpx.TransportError):
            return client.get("/")

    def run(*command):
        start(*(word.format(port=port) for word in command))
        wait_until(answers)
        return lambda total: client.post("/orders", json={"total": total}).status_code

    with reserved_port() as port:
        options = {"timeout": 60, "trust_env": False, "headers": {"Connection": "close"}}
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", **options) as client:
            yield run


@contextmanager
def events_locked(settings, sql, waiters):
    """What is submitted in the block waits until so many connections are at work at once."""
    with ThreadPoolExecutor(8) as pool, psycopg.connect(settings.database_url) as gate:
        gate.execute("LOCK outbox.events")
        yield pool
        wait_until(lambda: sql(WAITING)[0][0] >= waiters)


def assert_one_event_for_each_order(sql, count):
    orders = sql("SELECT id::text FROM orders")
    assert (len(orders), sorted(sql(QUEUED))) == (count, sorted(orders))


def assert_the_children_had_their_own_connections(sql):
    [(parent,)] = sql("SELECT min(backend) FROM orders WHERE total = 1000")
    children = sql("SELECT DISTINCT backend FROM orders WHERE total < 1000")
    assert len(children) == 2
    assert (parent,) not in children


def test_a_flask_view_records_and_a_handler_uses_db_session_once(store, start, settings, sql, topics):
    topics.create(name="store.orders")
    start("outbox", "consume", "jobs:invoicing")
    client = store.app.test_client()
    assert [client.post("/orders", json={"total": total}).status_code for total in (5, -1, 7)] == [200, 500, 200]
    with running(Relay(settings)):
        wait_until(lambda: len(topics.read("store.orders")) == 2)
    copies = [{"key": it.key(), "value": it.value(), "headers": it.headers()} for it in topics.read("store.orders")]
    topics.send("store.orders", copies)
    wait_until(lambda: topics.committed("invoicing", "store.orders") == [4])
    assert sql("SELECT total FROM invoices ORDER BY total") == [(5,), (7,)]


@pytest.mark.sqlalchemy
def test_db_session_commits_with_the_event_in_any_app_context(store, rig):
    consumer = rig.consumer(session_factory=flask_sessions(store.app))

    @consumer.handler(rig.topic, retry=ONCE)
    def handle(event, session):
        assert store.db.session() is session
        if "removed" in event.data:
            store.db.session.remove()
        with store.app.app_context() if "nested" in event.data else ExitStack():
            write(store.db.session, event.data)
            store.db.session.commit()
        if "fails" in event.data:
            raise ValueError("after its commit")

    rig.send("fails", "nested fails", "removed fails", "nested", "removed", "works")
    with running(consumer):
        rig.wait_for_offset(6)
    assert sorted(rig.effects()) == ["nested", "removed", "works"]
    assert rig.sql("SELECT error FROM outbox.parked") == [("after its commit",)] * 3
    assert store.app.test_client().post("/orders", json={"total": 1}).status_code == 200


def test_db_session_itself_is_refused_with_the_fix(store, rig):
    consumer = rig.consumer(session_factory=store.db.session)
    consumer.handler(rig.topic)(lambda event, session: None)
    with store.app.app_context(), pytest.raises(ConfigurationError, match=r"flask_sessions\(app\)"):
        consumer.run()
    with pytest.raises(ConfigurationError, match="takes the Flask app"):
        flask_sessions(store.db)


def test_a_context_manager_that_swallows_errors_cannot_mark_a_failed_event_processed(rig, engine):
    @contextmanager
    def forgiving():
        with suppress(ValueError), sessionmaker(engine)() as session:
            yield session
            session.commit()

    consumer = rig.consumer(session_factory=forgiving)
    consumer.handler(rig.topic, retry=ONCE)(lambda event, session: write(session, int(event.data)))
    rig.send("no number", "1")
    with running(consumer):
        rig.wait_for_offset(2)
    assert (rig.effects(), len(rig.letters()), rig.count("processed_events")) == (["1"], 1, 1)


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
def test_fastapi_requests_overlap_and_each_records_with_its_order(serve, settings, sql, monkeypatch, driver):
    monkeypatch.setenv("DATABASE_URL", url_for(settings, driver))
    order = serve("uvicorn", "api:app", "--port", "{port}")
    with events_locked(settings, sql, waiters=3) as pool:
        statuses = pool.map(order, [1, 2, -1, 3])
    assert list(statuses) == [200, 200, 500, 200]
    assert_one_event_for_each_order(sql, 3)


def test_gunicorn_workers_forked_from_a_warm_parent_record(folder, serve, settings, sql):
    with (folder / "store.py").open("a") as file:
        file.write(WARM_UP)
    order = serve("gunicorn", "store:app", *FRONT_END)
    with events_locked(settings, sql, waiters=2) as pool:
        statuses = pool.map(order, range(1, 21))
    assert set(statuses) == {200}
    assert_one_event_for_each_order(sql, 21)
    assert_the_children_had_their_own_connections(sql)


@pytest.mark.long
def test_celery_workers_forked_from_a_warm_parent_record(folder, start, settings, sql):
    (folder / "queue").mkdir()
    (folder / "sent").mkdir()
    (folder / "celeryconfig.py").write_text(CELERY_CONFIG)
    (folder / "warm.py").write_text(f"from tasks import *{WARM_UP}")
    (folder / "send.py").write_text("from tasks import *\nfor total in range(1, 11): import_order.delay(total)")
    start("celery", "--app", "warm:celery", "worker", "--pool", "prefork", "--concurrency", "2")
    subprocess.run([sys.executable, "send.py"], cwd=folder, check=True, timeout=120)
    wait_until(lambda: sql(QUEUED))
    with events_locked(settings, sql, waiters=2):
        for task in list((folder / "sent").iterdir()):  # moved whole, because this broker can read half a file
            task.rename(folder / "queue" / task.name)
    wait_until(lambda: len(sql(QUEUED)) == 11)
    assert_one_event_for_each_order(sql, 11)
    assert_the_children_had_their_own_connections(sql)


def test_under_gevent_one_worker_has_many_greenlets_in_record_at_once(folder, serve, settings, sql):
    (folder / "gunicorn.conf.py").unlink()
    [command] = re.findall(r"^\$ (gunicorn .*gevent.*)", page("recipes.md"), re.MULTILINE)
    order = serve(*command.split(), *FRONT_END)
    with events_locked(settings, sql, waiters=5) as pool:
        statuses = pool.map(order, [1, 2, -1, 3, 4, 5])
    assert list(statuses) == [200, 200, 500, 200, 200, 200]
    assert_one_event_for_each_order(sql, 5)


@pytest.mark.sqlalchemy
def test_with_several_binds_the_event_shares_the_models_transaction(folder, store, engine, sql):
    add_and_announce = runpy.run_path(folder / "binds.py")["add_and_announce"]
    with Session(create_engine("sqlite://"), binds={store.Order: engine}) as session:
        add_and_announce(session, store.Order(total=1))
        session.rollback()
        add_and_announce(session, store.Order(total=2))
        session.commit()
    assert_one_event_for_each_order(sql, 1)


@pytest.mark.sqlalchemy
def test_tenants_share_one_outbox_and_each_event_is_handled_in_its_own_schema(folder, store, engine, sql, topics):
    topics.create(name="tenant.orders")
    recipe, totals = runpy.run_path(folder / "tenants.py"), {"acme": [1, 2, 3], "Big Co": [4, 5, 6]}
    for tenant in totals:
        sql(f'CREATE SCHEMA "{tenant}"; SET search_path = "{tenant}"; {TABLES}')
    for turn in range(3):
        for tenant in totals:
            with Session(engine) as session, session.begin():
                recipe["place_order"](session, tenant, totals[tenant][turn])
    with running(Relay()), running(recipe["invoicing"]):
        wait_until(lambda: sql("SELECT count(*) FROM outbox.processed_events") == [(6,)])
    for tenant, expected in totals.items():
        assert sql(f'SELECT array_agg(total ORDER BY order_id) FROM "{tenant}".invoices') == [(expected,)]
    assert sql("SELECT id FROM public.invoices") == []


def test_a_consumer_refuses_a_process_that_gevent_has_patched():
    program = """
from gevent import monkey; monkey.patch_all()
from outbox.consumers import Consumer
(consumer := Consumer("c")).external("t")(print)
consumer.run()"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert "ConfigurationError: A consumer cannot run in a process that gevent has patched" in ended.stderr


@pytest.fixture
def recipe(folder, monkeypatch):
    """Load one of the files. Its event classes and its listeners on every Session end with the test."""
    before, loaded = set(declarations), []

    def load(name):
        loaded.append(SimpleNamespace(**runpy.run_path(str(folder / name))))
        return loaded[-1]

    yield load
    for kind in declarations.keys() - before:
        del declarations[kind]
    for hook in filter(None, (getattr(each, "record_domain_events", None) for each in loaded)):
        event.remove(Session, "after_flush", hook)


def test_an_aggregates_events_commit_and_roll_back_with_it(recipe, engine):
    app = recipe("aggregates.py")
    app.Aggregate.metadata.create_all(engine)

    async def credit_asynchronously(account_id):
        asynchronous = create_async_engine(engine.url)
        async with AsyncSession(asynchronous) as session, session.begin():
            (await session.get(app.Account, account_id)).credit(7)
        await asynchronous.dispose()

    with watch(engine) as events, Session(engine) as session:
        account = app.Account()
        account_id = account.id
        account.credit(1)
        session.add(account)
        session.commit()
        account.credit(100)
        session.rollback()
        account.credit(2)
        with suppress(ZeroDivisionError), session.begin_nested():
            account.credit(200)
            session.flush()
            account.credit(300)
            raise ZeroDivisionError
        account.credit(3)
        session.commit()
        account.emit(app.Credited(account_id, 0))  # no column changes, and only the session now refers to it
        del account
        gc.collect()
        session.commit()
        asyncio.run(credit_asynchronously(account_id))
        account = session.get(app.Account, account_id)
        assert account.balance == 13
        account.emit(app.Credited(account_id, -13))
        session.delete(account)
        session.commit()
        assert [each.data.amount for each in events.recorded(app.Credited)] == [1, 2, 3, 0, 7, -13]


def test_a_backfill_covers_each_row_once_and_never_follows_a_newer_state(recipe, engine, sql):
    app = recipe("backfill.py")
    sql("INSERT INTO orders (total) SELECT 1 FROM generate_series(1, 501)")
    with watch(engine) as events, Session(engine) as request, ThreadPoolExecutor() as pool:
        with Session(engine) as session, session.begin():
            outbox.record(session, app.BackfillOrders())
        app.change_total(request, 7, 2)
        delivery = pool.submit(events.deliver, app.backfills, twice=True, limit=600)
        wait_until(lambda: sql(WAITING) == [(1,)], what="the chunk to wait for the request")
        request.commit()
        delivery.result(60)
        states = [each.data for each in events.recorded(app.OrderState, headers={"backfill": "true"})]
        assert [(each.id, each.total) for each in states] == [(n, 2 if n == 7 else 1) for n in range(1, 502)]
