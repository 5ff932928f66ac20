"""Middleware and Sentry, through `outbox.testing`."""

import logging
from contextlib import asynccontextmanager, contextmanager, suppress

import pytest
import sentry_sdk
from sentry_sdk.transport import Transport
from structlog.contextvars import bound_contextvars, get_contextvars

import outbox
from outbox.consumers import Consumer, PermanentError
from outbox.testing import watch
from tests.consumers.rig import ONCE, QUICK, write
from tests.docs.pages import files_in


@pytest.fixture
def deliver(engine, sql):
    sql("CREATE TABLE effects (n serial, name text)")

    def run(consumer, *payloads):
        with watch(engine) as events:
            with engine.begin() as connection:
                outbox.record_many(connection, [outbox.Message("orders", each) for each in payloads])
            return events.deliver(consumer, twice=True, raises=False)

    return run


def test_middleware_is_entered_in_order_around_every_try_and_not_for_a_duplicate(deliver):
    steps = []

    def named(name):
        @contextmanager
        def around(event):
            steps.append(f"enter {name}")
            try:
                yield
            finally:
                steps.append(f"leave {name}")

        return around

    consumer = Consumer("billing", middleware=[named("outer"), named("inner")])

    @consumer.external("orders", retry=QUICK)
    async def call(event):
        steps.append("call")
        if event.attempt == 1:
            raise ValueError

    deliver(consumer, 1)
    assert steps == ["enter outer", "enter inner", "call", "leave inner", "leave outer"] * 2


@contextmanager
def gives_up(event):
    try:
        yield
    except ZeroDivisionError as error:
        raise PermanentError from error


@contextmanager
def fails_afterwards(event):
    with suppress(ZeroDivisionError):
        yield
    raise KeyError


@asynccontextmanager
async def asynchronous(event):
    yield


@pytest.mark.parametrize(
    ("middleware", "error"),
    [
        ([lambda event: suppress(Exception)], ZeroDivisionError),
        ([gives_up], PermanentError),
        ([lambda event: suppress(Exception), fails_afterwards], ZeroDivisionError),
        ([lambda event: suppress(Exception), lambda event: int("x")], ValueError),
        ([asynchronous], outbox.ConfigurationError),
    ],
)
def test_middleware_can_replace_an_error_but_cannot_have_a_failed_call_commit(deliver, sql, middleware, error):
    consumer = Consumer("billing", middleware=middleware)
    consumer.handler("orders", retry=ONCE)(lambda event, session: (write(session, "half"), 1 / 0))
    report = deliver(consumer, 1)
    assert ([type(each) for each in report.errors], len(report.dead), sql("TABLE effects")) == ([error], 1, [])


def test_the_recipe_carries_the_context_through_a_handler_to_the_next(deliver, settings, monkeypatch):
    monkeypatch.setenv("OUTBOX_DATABASE_URL", settings.database_url)
    exec(files_in("middleware.md")["context.py"], recipe := {})
    consumer, seen = Consumer("billing", middleware=[recipe["context_from_headers"]]), []
    consumer.handler("orders")(lambda event, session: outbox.record(session, "invoices", event.data))

    @consumer.external("invoices")
    async def mail(event):
        seen.append((event.data, recipe["tenant"].get(), get_contextvars()["correlation_id"]))

    deliver(consumer, "from a script")
    recipe["tenant"].set("acme")
    with bound_contextvars(correlation_id="c1"):
        deliver(consumer, "from a request")
    assert seen == [("from a script", None, None), ("from a request", "acme", "c1")]


@pytest.fixture
def sentry():
    sent = []

    class Kept(Transport):
        def capture_envelope(self, envelope):
            sent.extend(filter(None, [envelope.get_event()]))

    # The integrations that it would add for the installed frameworks patch those for the rest of the test process.
    sentry_sdk.init("http://key@127.0.0.1/1", transport=Kept, auto_enabling_integrations=False)
    yield sent
    sentry_sdk.get_client().close()
    sentry_sdk.get_global_scope().set_client(None)


def test_sentry_gets_each_dead_letters_own_exception_and_the_log_gets_no_payload(deliver, sentry, caplog):
    consumer = Consumer("billing")

    @consumer.handler("orders", retry=QUICK)
    def invoice(event, session):
        return {}[event.data] if event.data == "secret" else int(event.data)

    report = deliver(consumer, "secret", "private")
    found = {}
    for event in sentry:
        [error] = event["exception"]["values"]
        found[error["type"]] = error["stacktrace"]["frames"][-1]["function"], event["tags"]["outbox.event_id"]
    ids = {each.data: str(each.id) for each in report.dead}
    assert len(sentry) == 2
    assert found == {"KeyError": ("invoice", ids["secret"]), "ValueError": ("invoice", ids["private"])}
    assert [record.exc_info for record in caplog.records if record.levelno == logging.ERROR] == [None, None]
    assert "secret" not in caplog.text
