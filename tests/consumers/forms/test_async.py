"""What is particular to async handlers. The promises that all forms share are in test_promises."""

import asyncio
import threading
from contextlib import asynccontextmanager, suppress

import pytest
from sqlalchemy import create_engine, event, make_url, select, text
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import outbox
from outbox import migrations
from outbox.consumers import Consumer, independent
from outbox.errors import SchemaError
from outbox.testing import awatch, watch
from tests.consumers.rig import ONCE, QUICK, write

pytestmark = pytest.mark.sqlalchemy


class Base(DeclarativeBase):
    pass


class Effect(Base):
    __tablename__ = "effects"
    n: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


def engine_for(url, driver, **options):
    return create_async_engine(make_url(url).set(drivername=f"postgresql+{driver}"), **options)


class App:
    """Its handlers run through `outbox.testing`, on its own loop."""

    def __init__(self, url, driver, runner):
        self.url, self.driver, self.run = url, driver, runner.run
        self.engine = engine_for(url, driver)
        self.sessions = async_sessionmaker(self.engine)
        self.plain = create_engine(make_url(url).set(drivername="postgresql+psycopg"))
        with self.plain.begin() as connection:
            connection.exec_driver_sql("DELETE FROM effects")

    def handle(self, function, factory=None, **options):
        """Returns the error of the one attempt as text, or None, and then the effects."""
        consumer = Consumer("billing", session_factory=factory or self.sessions)
        consumer.handler("orders", retry=ONCE, **options)(function)

        async def deliver():
            async with awatch(self.engine) as events:
                async with self.sessions.begin() as session:
                    await outbox.arecord(session, "orders", 1)
                return (await events.deliver(consumer, raises=False)).errors

        errors = self.run(deliver())
        return repr(errors[0]) if errors else None, self.effects()

    def effects(self):
        with self.plain.connect() as connection:
            return connection.scalars(select(Effect.name).order_by(Effect.n)).all()


@pytest.fixture(scope="module")
def url(services):
    url = services.create_database()
    migrations.migrate(outbox.configure(database_url=url))
    engine = create_engine(make_url(url).set(drivername="postgresql+psycopg"))
    Base.metadata.create_all(engine)
    engine.dispose()
    return url


@pytest.fixture(params=["asyncpg", "psycopg"])
def app(request, url, no_outside_settings):
    outbox.configure(database_url=url)
    with asyncio.Runner() as runner:
        app = App(url, request.param, runner)
        yield app
        assert app.engine.pool.checkedout() == 0
        runner.run(app.engine.dispose())
        app.plain.dispose()


@pytest.mark.parametrize("fails", [False, True])
def test_commits_and_rollbacks_of_the_handlers_sessions_are_savepoints(app, fails):
    async def handle(event, session):
        session.add(Effect(name="kept"))
        await session.commit()
        session.add(Effect(name="undone"))
        await session.flush()
        await session.rollback()
        async with app.sessions.begin() as other:
            other.add(Effect(name="joined"))
        streamed = await session.stream_scalars(select(Effect.name).order_by(Effect.n))
        assert [name async for name in streamed] == ["kept", "joined"]
        with independent():
            async with app.sessions.begin() as audit:
                audit.add(Effect(name="audit"))
        assert app.effects() == ["audit"]
        if fails:
            raise ValueError

    assert app.handle(handle) == (("ValueError()", ["audit"]) if fails else (None, ["kept", "joined", "audit"]))


def test_another_task_can_read_by_itself_and_use_the_handlers_session(app):
    async def count():
        async with app.sessions() as other:
            return len((await other.scalars(select(Effect))).all())

    async def handle(event, session):
        await asyncio.create_task(session.run_sync(write, "from a task"))
        assert await asyncio.gather(count(), count()) == [0, 0]

    assert app.handle(handle) == (None, ["from a task"])


@pytest.mark.parametrize("place", ["task", "thread", "blocking"])
def test_a_write_that_cannot_join_is_refused(app, place):
    async def in_a_session():
        async with app.sessions.begin() as other:
            other.add(Effect(name="apart"))

    def on_a_plain_engine():
        with app.plain.begin() as connection:
            write(connection, "apart")

    async def handle(event, session):
        with suppress(outbox.TransactionError):
            if place == "blocking":
                on_a_plain_engine()
            else:
                await (asyncio.create_task(in_a_session()) if place == "task" else asyncio.to_thread(on_a_plain_engine))

    error, effects = app.handle(handle)
    assert ("independent()" in error, effects) == (True, [])


def test_the_applications_other_tasks_are_left_alone(app):
    began, wrote = asyncio.Event(), asyncio.Event()

    async def request():
        await began.wait()
        async with app.sessions.begin() as session:
            session.add(Effect(name="request"))
        wrote.set()

    async def handle(event, session):
        began.set()
        await wrote.wait()
        raise ValueError

    async def start():
        return [asyncio.create_task(request())]

    tasks = app.run(start())
    assert (app.handle(handle), tasks[0].done()) == (("ValueError()", ["request"]), True)


@pytest.mark.parametrize("waits", [True, False])
def test_statements_that_overlap_fail_the_attempt(app, waits):
    tasks = []

    async def handle(event, session):
        await session.run_sync(write, "first")
        tasks.append(asyncio.create_task(session.execute(text("SELECT pg_sleep(0.2)"))))
        await asyncio.sleep(0.02)
        if waits:
            await asyncio.gather(*tasks, session.run_sync(write, "second"), return_exceptions=True)

    async def finish():
        await asyncio.gather(*tasks, return_exceptions=True)

    error, effects = app.handle(handle)
    app.run(finish())
    assert ("at the same time" in error, effects) == (True, [])


@pytest.mark.parametrize("ending", [None, "COMMIT", "ROLLBACK"])
def test_the_drivers_own_connection_works_and_is_guarded(app, ending):
    async def copy(driver, name):
        if app.driver == "asyncpg":
            await driver.copy_records_to_table("effects", records=[(name,)], columns=["name"])
        else:
            async with driver.cursor() as cursor, cursor.copy("COPY effects (name) FROM STDIN") as rows:
                await rows.write_row([name])

    async def handle(event, session):
        driver = (await (await session.connection()).get_raw_connection()).driver_connection
        await copy(driver, "copied")
        with suppress(ValueError):
            async with driver.transaction():
                await copy(driver, "undone")
                raise ValueError
        if ending:
            with suppress(outbox.TransactionError):
                await driver.execute(ending)
            await copy(driver, "without a claim")

    error, effects = app.handle(handle)
    assert ("ended its transaction" in (error or ""), effects) == (bool(ending), [] if ending else ["copied"])


def test_a_late_call_is_cancelled(app):
    async def handle(event, session):
        await session.run_sync(write, "late")
        await session.execute(text("SELECT pg_sleep(60)"))

    error, effects = app.handle(handle, timeout=0.2)
    assert (error.startswith("HandlerTimeout"), effects) == (True, [])


def test_a_scoped_session_or_a_context_manager_can_be_the_factory(app):
    scoped, steps = async_scoped_session(app.sessions, asyncio.current_task), []

    async def through_the_registry(event, session):
        assert scoped() is session
        scoped.add(Effect(name="scoped"))

    @asynccontextmanager
    async def managed():
        async with app.sessions() as session:
            with suppress(ValueError):
                yield session
            steps.append("left")

    async def fails(event, session):
        session.add(Effect(name="swallowed"))
        raise ValueError

    assert app.handle(through_the_registry, scoped) == (None, ["scoped"])
    assert not scoped.registry.registry
    assert (app.handle(fails, managed), steps) == (("ValueError()", ["scoped"]), ["left"])


@pytest.mark.parametrize("has_factory", [True, False])
def test_awatch_delivers_inside_a_test_that_rolls_back(app, has_factory):
    consumer = Consumer("billing", session_factory=app.sessions if has_factory else None)

    @consumer.handler("orders", retry=QUICK)
    async def invoice(event, session):
        session.add(Effect(name=f"attempt {event.attempt}"))
        await session.commit()
        await outbox.arecord(session, "invoices", event.data)
        if has_factory:
            async with app.sessions.begin() as other:
                other.add(Effect(name="joined"))
        if event.attempt == 1:
            raise ValueError

    async def test():
        async with app.engine.connect() as connection, connection.begin() as transaction:
            async with AsyncSession(connection, join_transaction_mode="create_savepoint") as session:
                async with awatch(session) as events:
                    await outbox.arecord(session, "orders", 7)
                    await events.deliver(consumer, twice=True)
                    await events.assert_recorded("invoices", data=7)
                names = (await session.scalars(select(Effect.name).order_by(Effect.n))).all()
            await transaction.rollback()
            return names

    assert app.run(test()) == ["attempt 2", "joined"][: 1 + has_factory]
    assert app.effects() == []


def test_with_no_factory_each_handler_gets_its_own_kind_of_session(rig, engine):
    consumer = rig.consumer()
    consumer.handler(rig.topic, type="plain")(lambda event, session: write(session, event.data))

    @consumer.batch(rig.topic, type="async")
    async def handle(events, session):
        session.add_all(Effect(name=event.data) for event in events)

    async def main():
        task = asyncio.create_task(consumer.arun())
        await asyncio.to_thread(rig.wait_for_effects, 2)
        consumer.stop()
        await task

    rig.send("k1", type="async")
    rig.send("k2", type="plain")
    asyncio.run(main())
    with watch(engine) as events:
        with engine.begin() as connection:
            outbox.record(connection, rig.topic, "from a plain test", type="async")
        events.deliver(consumer)
    assert rig.effects() == ["k1", "k2", "from a plain test"]


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
def test_arun_uses_the_applications_loop_and_pool_and_finishes_its_calls_when_cancelled(rig, driver):
    engine, threads = engine_for(rig.settings.database_url, driver), set()
    event.listen(engine.sync_engine, "before_cursor_execute", lambda *_: threads.add(threading.current_thread()))
    consumer = rig.consumer(session_factory=async_sessionmaker(engine))
    began, may_end = asyncio.Event(), asyncio.Event()

    @consumer.handler(rig.topic)
    async def handle(event, session):
        event.progress(1, 2)  # on the loop that must also run the statement, so this would never return if it waited
        began.set()
        while not event.cancel_requested():
            await asyncio.sleep(0.01)
        await may_end.wait()
        session.add(Effect(name=event.data))

    async def main():
        task = asyncio.create_task(consumer.arun())
        await began.wait()
        while not rig.count("progress"):
            await asyncio.sleep(0.01)
        rig.sql(
            "INSERT INTO outbox.cancellations (event_id, withdrawn, own) VALUES (%s, false, false)",
            sent["headers"]["ce_id"],
        )
        for _ in range(2):
            task.cancel()
            await asyncio.sleep(0.2)
        assert not task.done()
        may_end.set()
        await asyncio.wait([task])
        assert (task.cancelled(), engine.pool.checkedout()) == (True, 0)
        await engine.dispose()

    [sent, _] = rig.send("k1", "k2")
    asyncio.run(asyncio.wait_for(main(), 60))
    assert (rig.effects(), rig.offsets(), threads) == (["k1"], [1], {threading.current_thread()})


def test_arun_says_at_once_that_it_has_failed(empty_settings, caplog):
    consumer = Consumer("billing")
    consumer.external("orders")(lambda event: None)
    with pytest.raises(SchemaError):
        asyncio.run(consumer.arun())
    assert "outbox migrate" in caplog.text
