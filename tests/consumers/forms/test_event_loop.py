"""Async handlers when the event loop, the session factory or the server misbehaves."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from sqlalchemy import create_engine, event, exc, make_url
from sqlalchemy.ext.asyncio import async_scoped_session, async_sessionmaker
from sqlalchemy.orm import scoped_session, sessionmaker
from sqlalchemy.util import await_only

from outbox.consumers.event_loop import EventLoop
from outbox.consumers.service import HandlerStuck
from outbox.consumers.storage.store import Store, is_outage
from outbox.lifecycle import in_background
from tests.consumers.forms.test_async import Effect, engine_for
from tests.consumers.rig import ONCE
from tests.support.running import running
from tests.support.waiting import wait_until

pytestmark = pytest.mark.sqlalchemy


@pytest.mark.parametrize("is_async", [True, False])
def test_calls_that_are_given_the_same_session_cannot_commit_without_their_effects(rig, is_async):
    url, added = make_url(rig.settings.database_url), threading.Event()

    def plain(event, session):
        session.add(Effect(name=event.data))
        added.set()
        rig.wait_for_letters(1)

    async def asynchronous(event, session):
        session.add(Effect(name=event.data))
        added.set()
        await asyncio.to_thread(rig.wait_for_letters, 1)

    engine = create_engine(url.set(drivername="postgresql+psycopg"))
    if is_async:  # as with a request's id in a context variable, which no handler has
        factory = async_scoped_session(async_sessionmaker(engine_for(url, "asyncpg")), lambda: None)
    else:
        factory = scoped_session(sessionmaker(engine), lambda: None)
    consumer = rig.consumer(session_factory=factory)
    consumer.handler(rig.topic, retry=ONCE)(asynchronous if is_async else plain)
    rig.send("a1")
    with running(consumer):
        assert added.wait(60)
        rig.send("b1")
        rig.wait_for_offset(2)
    engine.dispose()
    assert (rig.count("processed_events"), rig.effects()) == (0, [])
    assert ["two calls at once" in letter.error for letter in rig.letters()] == [True, True]


@pytest.mark.parametrize("blocks", [True, False])
def test_a_handler_that_never_returns_ends_the_run_and_its_place_is_stored(rig, blocks):
    consumer, release = rig.consumer(stuck_after=0.2), threading.Event()

    @consumer.handler(rig.topic, retry=ONCE, timeout=0.5)
    async def never_returns(event, session):
        while not release.wait(60 if blocks else 0):
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.05)

    rig.send("a1")
    try:
        assert isinstance(in_background(consumer.run).exception(30), HandlerStuck)
        [letter] = rig.letters()
    finally:
        release.set()
    assert "in never_returns" in letter.traceback


def test_a_call_that_gets_its_connection_after_the_consumer_has_ended_does_not_start(rig):
    engine, calls = engine_for(rig.settings.database_url, "asyncpg"), []
    consumer = rig.consumer(session_factory=async_sessionmaker(engine))
    waits, may_go_on = asyncio.Event(), asyncio.Event()

    @consumer.handler(rig.topic)
    async def handle(event, session):
        calls.append(event.data)

    @event.listens_for(engine.sync_engine, "before_cursor_execute")
    def delay_the_claim(connection, cursor, statement, *_):
        if ".claim(" in statement:
            waits.set()
            await_only(may_go_on.wait())

    async def main():
        task = asyncio.create_task(consumer.arun())
        await waits.wait()
        task.cancel()
        await asyncio.wait([task])
        may_go_on.set()
        await asyncio.to_thread(wait_until, lambda: not engine.pool.checkedout())
        await engine.dispose()

    rig.send("a1")
    asyncio.run(asyncio.wait_for(main(), 60))
    assert (calls, rig.count("processed_events")) == ([], 0)


def test_work_that_is_cancelled_before_it_begins_is_done_all_the_same():
    async def main():
        with ThreadPoolExecutor() as threads:
            done = threads.submit(EventLoop(asyncio.get_running_loop()).call, str, 7)
            while not (others := asyncio.all_tasks() - {asyncio.current_task()}):
                time.sleep(0.01)  # so that the request comes between two turns of the loop
                await asyncio.sleep(0)
            others.pop().cancel()
            return await asyncio.wrap_future(done)

    assert asyncio.run(main()) == "7"


def test_a_call_that_an_early_timer_has_cancelled_ends_after_its_timeout():
    class Early(asyncio.SelectorEventLoop):
        def call_at(self, when, *arguments, **keywords):
            return super().call_at(when - 0.1, *arguments, **keywords)

    async def catches():
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    async def main():
        deadline = time.monotonic() + 0.15
        await asyncio.to_thread(EventLoop(asyncio.get_running_loop()).wait_for, catches(), 0.15)
        assert time.monotonic() >= deadline

    with asyncio.Runner(loop_factory=Early) as runner:
        runner.run(main())


@pytest.mark.parametrize("arguments", [{"target_session_attrs": "standby"}, {"database": "being restored"}])
def test_any_failure_of_asyncpg_to_connect_is_an_outage(settings, arguments):
    engine = engine_for(settings.database_url, "asyncpg", connect_args=arguments).sync_engine
    with closing(EventLoop()) as loop:
        store = Store(engine, settings, loop)
        for action in (store.check, lambda: store.rows("SELECT 1")):
            with pytest.raises(exc.DBAPIError) as raised:
                action()
            assert is_outage(raised.value)
