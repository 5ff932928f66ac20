import functools
from dataclasses import dataclass
from datetime import timedelta

import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlalchemy.orm import sessionmaker

import outbox
from outbox import ConfigurationError
from outbox.consumers import Consumer, Event, RetryLater, RetryPolicy
from tests.support.running import outbox_command


@dataclass
class Order:
    id: int


class Opaque:
    pass


def plain(event, session): ...


async def coroutine(event, session): ...


def generator(event, session):
    yield


async def async_generator(event):
    yield


def one_argument(event): ...


def payload_not_event(order: Order, session): ...


def single_for_batch(events: Event, session): ...


def undecodable(event: Event[Opaque], session): ...


def unknown_name(event: "Event[Missing]", session): ...  # noqa: F821


class AsyncCallable:
    async def __call__(self, event, session): ...


@pytest.mark.parametrize(
    ("kind", "function", "fix"),
    [
        ("handler", generator, "Remove the yield"),
        ("external", async_generator, "Remove the yield"),
        ("handler", one_argument, r"must take \(event, session\)"),
        ("external", plain, r"must take \(event\)"),
        ("handler", Order, "not a function"),
        ("handler", payload_not_event, "event.data"),
        ("batch", single_for_batch, r"list\[Event\]"),
        ("handler", undecodable, "dataclass"),
        ("handler", unknown_name, "Missing"),
    ],
)
def test_a_function_that_its_decorator_cannot_run_is_refused(kind, function, fix):
    with pytest.raises(ConfigurationError, match=fix):
        getattr(Consumer("c"), kind)("orders")(function)


@pytest.mark.parametrize("function", [coroutine, AsyncCallable(), functools.partial(coroutine)])
def test_an_async_handler_is_refused_a_plain_session(function):
    with pytest.raises(ConfigurationError, match="async_sessionmaker"):
        Consumer("c", session_factory=sessionmaker()).handler("orders")(function)


def test_a_plain_handler_is_refused_an_async_session():
    with pytest.raises(ConfigurationError, match="async def"):
        Consumer("c", session_factory=async_sessionmaker()).handler("orders")(plain)


@pytest.mark.parametrize(
    "options",
    [
        {"retry": 3},
        {"on_dead": "drop"},
        {"timeout": 0},
        {"timeout": None},
        {"timeout": float("nan")},
        {"concurrency": 0},
        {"rate_limit": "5/s"},
        {"rate_limit": 0},
        {"priority": "high"},
        {"dedup_by": "order_id"},
        {"breaker": 0},
        {"type": ["a", "b"]},
        {"retries": 3},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ConfigurationError, match=f"plain.*{next(iter(options))}"):
        Consumer("c").handler("orders", **options)(plain)


@pytest.mark.parametrize(("first", "second"), [("a", "a"), (None, "a"), ("a", None), (None, None)])
def test_handlers_that_could_match_one_event_are_refused(first, second):
    consumer = Consumer("c")
    consumer.handler("orders", type=first)(plain)
    consumer.handler("refunds", type=second)(plain)
    with pytest.raises(ConfigurationError, match="could both match"):
        consumer.external("orders", type=second)(one_argument)


def test_only_the_events_annotation_has_to_resolve_and_the_function_stays_callable():
    def invoice(event: "Event[Order]", session: "OnlyForTypeCheckers"): ...  # noqa: F821

    assert Consumer("c").handler("orders")(invoice) is invoice


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: Consumer("a b"), "name"),
        (lambda: Consumer("c").handler(plain), "needs a topic"),
        (lambda: Consumer("c").handler("^orders.*")(plain), "not a legal topic"),
        (lambda: Consumer("c", session_factory="db"), "sessionmaker"),
        (lambda: Consumer("c").run(), "no handlers"),
        (lambda: RetryPolicy(attempts=0), "attempts"),
        (lambda: RetryPolicy(initial="5s"), "initial"),
        (lambda: RetryLater("soon"), "seconds"),
    ],
)
def test_other_mistakes_name_their_fix(mistake, fix):
    with pytest.raises(ConfigurationError, match=fix):
        mistake()


def test_default_waits_grow_from_seconds_to_an_hour_with_jitter():
    policy = RetryPolicy()
    waits = [policy.wait_after(failures) for failures in range(1, policy.attempts)]
    assert waits == sorted(waits)
    assert 4 <= waits[0] <= 5
    assert 2880 <= waits[-1] <= 3600
    assert len({policy.wait_after(1) for _ in range(10)}) > 1
    assert RetryPolicy(maximum=timedelta(minutes=1)).wait_after(100_000) <= 60


@pytest.mark.parametrize(
    ("factory", "error", "fix"),
    [
        (lambda url: sessionmaker(), ConfigurationError, "default engine"),
        (lambda url: sessionmaker(create_engine("sqlite://")), ConfigurationError, "psycopg"),
        (
            lambda url: sessionmaker(create_engine(url, isolation_level="AUTOCOMMIT")),
            outbox.TransactionError,
            "autocommit",
        ),
        (lambda url: None, outbox.SchemaError, "outbox migrate"),
    ],
)
def test_a_consumer_that_could_not_keep_its_promise_does_not_start(empty_settings, factory, error, fix):
    url = empty_settings.database_url.replace("postgresql:", "postgresql+psycopg:")
    consumer = Consumer("c", session_factory=factory(url))
    consumer.handler("orders")(plain)
    with pytest.raises(error, match=fix):
        consumer.run()


@pytest.mark.parametrize(
    ("target", "fix"),
    [
        ("shop/jobs.py", "MODULE:NAME"),
        ("no.such.module:consumer", "There is no module"),
        ("outbox.console.demo.shop:biling", "That module has: billing"),
    ],
)
def test_the_command_explains_a_wrong_target(empty_settings, target, fix):
    result = outbox_command(empty_settings, "consume", target)
    assert result.returncode == 1
    assert fix in result.stderr
    assert "Traceback" not in result.stderr
