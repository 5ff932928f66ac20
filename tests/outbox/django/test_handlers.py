"""What is Django's own. The promises that every form keeps are tested in tests/consumers/forms."""

import asyncio
import subprocess
import sys
import threading
from contextlib import suppress
from contextvars import ContextVar, copy_context

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import IntegrityError, close_old_connections, connection, connections, transaction
from sqlalchemy import NullPool, create_engine, make_url

import outbox.consumers
import outbox.django
from outbox import ConfigurationError, TransactionError
from outbox.consumers import independent
from tests.outbox.django.conftest import handle
from tests.outbox.django.project import effect_model, effects, execute, write
from tests.support.running import ROOT


def on_a_thread(function):
    """With a copy of the handler's context, as asyncio.to_thread and sync_to_async give."""

    def run():
        with suppress(TransactionError):
            function()
        connections.close_all()

    thread = threading.Thread(target=copy_context().run, args=[run])
    thread.start()
    thread.join()


def fails_in_the_orm():
    for _ in range(2):
        effect_model().objects.create(n=0)


def hides_an_error_and_clears_the_mark():
    with suppress(IntegrityError):
        fails_in_the_orm()
    transaction.set_rollback(False)


async def independent_in_async_code():
    with independent():
        await sync_to_async(write)("not apart")


MISTAKES = {
    "commit": (transaction.commit, "Return to commit"),
    "rollback": (transaction.rollback, "Return to commit"),
    "the driver's rollback": (lambda: connection.connection.rollback(), "Return to commit"),
    "set_rollback": (lambda: transaction.set_rollback(True), "marked for rollback"),
    "a hidden error": (fails_in_the_orm, "marked for rollback"),
    "a cleared mark": (hides_an_error_and_clears_the_mark, "hid an SQL error"),
    "close": (lambda: connection.close(), "closed its connection"),
    "close_old_connections": (close_old_connections, "closed its connection"),
    "an open block": (lambda: transaction.atomic().__enter__(), "never left"),
    "another alias": (lambda: write("apart", "same"), "Write through the database 'default'"),
    "a function on another alias": (lambda: execute("SELECT add_effect('apart')", "same"), "another connection"),
    "another thread": (lambda: on_a_thread(lambda: write("apart")), "on the handler's own thread"),
    "independent() in async code": (lambda: async_to_sync(independent_in_async_code)(), "in the plain function"),
}


def test_a_mistake_fails_its_attempt_even_if_its_error_is_swallowed(any_test):
    mistakes, hooks = list(MISTAKES.items()), []

    def handler(event):
        write(f"attempt {event.attempt}")
        transaction.on_commit(lambda: hooks.append(event.attempt))
        if event.attempt <= len(mistakes):
            with suppress(Exception):
                mistakes[event.attempt - 1][1][0]()

    errors = handle(handler, attempts=len(mistakes) + 1)
    for (name, (_, text)), error in zip(mistakes, errors, strict=True):
        assert text in str(error), name
    assert (effects(), hooks) == ([f"attempt {len(mistakes) + 1}"], [len(mistakes) + 1])


def test_the_drivers_commit_commits_nothing(committing):
    def handler(event):
        write("once")
        with suppress(Exception):
            connection.connection.commit()
        with suppress(Exception):
            write("twice")

    assert (len(handle(handler)), effects()) == (1, [])


def test_the_orm_works_as_in_a_request(any_test):
    def handler(event):
        model = effect_model()
        model.objects.bulk_create([model(name="a"), model(name="b")])
        with suppress(IntegrityError), transaction.atomic():
            write("undone")
            model.objects.create(n=model.objects.first().n)
        write("".join(each.name for each in model.objects.select_for_update().order_by("n").iterator(chunk_size=1)))
        async_to_sync(sync_to_async(write))("async")
        assert execute("SELECT only_reads()", "same") == [(7,)]
        with pytest.raises(RuntimeError, match="durable"), transaction.atomic(durable=True):
            pass
        outbox.django.record("invoices", 1)

    for error in handle(handler):
        raise error
    assert effects() == ["a", "b", "ab", "async"]


def test_a_deferred_constraint_fails_with_djangos_error(any_test):
    [error] = handle(lambda event: execute("INSERT INTO deferred VALUES (1), (1)"))
    assert type(error) is IntegrityError


def test_hooks_follow_the_commit_and_one_that_raises_stops_nothing(any_test, caplog):
    tenant, seen = ContextVar("tenant"), []

    def handler(event):
        write("handled")
        tenant.set("acme")
        transaction.on_commit(lambda: int("a secret"))
        with suppress(ValueError), transaction.atomic():
            transaction.on_commit(lambda: write("of a savepoint"))
            raise ValueError
        transaction.on_commit(lambda: write(tenant.get()))
        transaction.on_commit(lambda: seen.append(effects("same" if any_test == "committed" else "default")))

    assert handle(handler, attempts=2) == []
    assert seen == [["handled", "acme"]] == [effects()]
    assert "A commit listener failed" in caplog.text
    assert "a secret" not in caplog.text


def test_an_independent_write_and_one_to_another_database_survive_the_rollback(committing):
    def handler(event):
        write("before")
        with independent(), transaction.atomic():
            write(f"audit {len(effects())}")
        write("after")
        write("elsewhere", "other")
        raise ValueError

    assert [type(error) for error in handle(handler)] == [ValueError]
    assert (effects(), effects("other")) == (["audit 0"], ["elsewhere"])


def test_a_rolled_back_test_also_lends_its_other_databases(committing):
    with transaction.atomic(), transaction.atomic("other"):
        write("the test's", "other")
        assert handle(lambda event: write(f"saw {len(effects('other'))}", "other")) == []
        assert effects("other") == ["the test's", "saw 1"]
        for alias in ("default", "other"):
            transaction.set_rollback(True, alias)
    assert effects("other") == []


def test_the_orm_in_a_sqlalchemy_handler_may_read_but_not_write(committing):
    def handler(event, session):
        assert effects() == []
        with suppress(TransactionError):
            write("twice") if event.attempt == 1 else on_a_thread(lambda: write("twice"))
        connections.close_all()

    errors = handle(handler, attempts=2, consumer=outbox.consumers.Consumer("billing"))
    assert ["register the handler with outbox.django.Consumer" in str(error) for error in errors] == [True, True]
    assert effects() == []


def test_sqlalchemy_in_a_django_handler_may_not_write(committing, databases):
    engine = create_engine(make_url(databases[0]).set(drivername="postgresql+psycopg"), poolclass=NullPool)

    def handler(event):
        with engine.begin() as other:
            other.exec_driver_sql("INSERT INTO effects (name) VALUES ('twice')")

    [error] = handle(handler)
    assert ("SQLAlchemy cannot join" in str(error), effects()) == (True, [])


def test_an_external_handler_is_in_autocommit(any_test):
    def handler(event):
        write("kept")
        with suppress(Exception):
            execute("SELECT 1 / 0")
        with pytest.raises(TransactionError, match="atomic"):
            outbox.django.record("mail", 1)
        with transaction.atomic():
            transaction.on_commit(lambda: write("by a hook"))
        connection.close()
        write("after connecting again")
        raise ValueError

    assert [type(error) for error in handle(handler, kind="external")] == [ValueError]
    assert effects() == ["kept", "by a hook", "after connecting again"]


def test_an_async_external_handler_can_use_the_orm(any_test):
    write("the test's")

    async def handler(event):
        await asyncio.sleep(0)
        await effect_model().objects.acreate(name=f"saw {await effect_model().objects.acount()}")

    assert handle(handler, kind="external", events=2) == []
    assert effects() == ["the test's", "saw 1", "saw 2"]


def test_a_handler_that_could_not_run_is_refused_at_once():
    async def asynchronous(event):
        pass

    consumer = outbox.django.Consumer("billing")
    with pytest.raises(ConfigurationError, match="no transactions in async code"):
        consumer.handler("orders")(asynchronous)
    with pytest.raises(ConfigurationError, match=r"must take \(events\)"):
        consumer.batch("orders")(lambda events, session: None)


def test_a_consumer_on_another_alias_is_not_delivered_to_silently(committing):
    with pytest.raises(ConfigurationError, match=r"connections\['other'\]"):
        handle(lambda event: None, consumer=outbox.django.Consumer("billing", using="other"))


@pytest.mark.long
def test_mypy_accepts_correct_handlers_and_catches_wrong_ones():
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy", "--strict", "tests/outbox/django/typed.py"]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert checked.returncode == 0, checked.stdout + checked.stderr
