"""Sessions that a handler's code opens work in the handler's transaction, and never undo each other's writes."""

import random
from contextlib import suppress

import pytest
from sqlalchemy import Delete, Update, create_engine, exc, func, select, text
from sqlalchemy.orm import Session, scoped_session, sessionmaker

import outbox
from outbox.consumers import PermanentError, independent
from tests.consumers.rig import QUICK, write
from tests.consumers.transactions.test_one_effect import Effect
from tests.support.running import running

pytestmark = [pytest.mark.sqlalchemy, pytest.mark.filterwarnings("error::sqlalchemy.exc.SAWarning")]

NAMES = select(Effect.name).order_by(Effect.n)


def test_every_way_to_open_a_session_writes_once_through_a_retry(app):
    scoped, seen = scoped_session(app.sessions), []

    def handle(event, session):
        write(session, "handler")
        with app.sessions.begin() as own:
            own.add(Effect(name="sessionmaker"))
        write(scoped, "scoped")
        scoped.commit()
        for name, bind in (("engine", app.engine), ("get_bind", session.get_bind())):
            with Session(bind) as own:
                write(own.connection(), name)
                outbox.record(own, "invoices", name)
                own.commit()
        with app.sessions() as own:
            seen.append(own.scalars(NAMES).all())
        if event.attempt == 1:
            raise TimeoutError

    assert [type(error) for error in app.handle(handle, attempts=2)] == [TimeoutError]
    assert seen == [app.effects()] * 2 == [["handler", "sessionmaker", "scoped", "engine", "get_bind"]] * 2


def test_a_running_consumer_joins_sessions_and_still_reports_progress(rig, engine):
    factory = sessionmaker(engine)
    consumer = rig.consumer(session_factory=factory)

    @consumer.handler(rig.topic, retry=QUICK)
    def handle(event, session):
        with factory.begin() as own:
            write(own, event.data)
        event.progress(event.attempt)
        assert not event.cancel_requested()
        assert rig.sql("SELECT done FROM outbox.progress") == [(event.attempt,)]
        assert event.attempt == 2

    rig.send("a")
    with running(consumer):
        assert rig.wait_for_effects(1) == ["a"]
        rig.wait_for_offset(1)
    assert (rig.effects(), rig.letters()) == (["a"], [])


def play(app, script):
    """Each step is a session's letter and what it does. The handler's own session is `a`."""

    def handle(event, session):
        sessions = {"a": session, "b": app.sessions(), "c": app.sessions()}
        for number, step in enumerate(script.split()):
            each, action = sessions[step[0]], step[2:]
            if action == "write":
                write(each, f"{step[0]}{number}")
            elif action == "raw":
                each.connection().connection.cursor().execute(
                    f"INSERT INTO effects (name) VALUES ('{step[0]}{number}')"
                )
            elif action == "call":
                each.execute(select(func.add_effect(f"{step[0]}{number}")))
            elif action == "read":
                each.execute(select(func.count(), func.max(Effect.n)))
            elif action == "lock":
                each.execute(NAMES.with_for_update())
            elif action == "set":
                each.execute(text("SET LOCAL shop.tenant = 'x'"))
            elif action == "fail":
                with suppress(exc.DataError):
                    each.execute(text("SELECT 1 / 0"))
            else:
                getattr(each, action)()

    return app.handle(handle)


ORDINARY = {
    "a.write b.read b.close": "a0",
    "b.read a.write b.read a.write b.close": "a1 a3",
    "b.set b.lock a.write b.close": "a2",
    "a.write b.write b.rollback b.write b.commit": "a0 b3",
    "a.write b.write b.fail b.rollback a.write": "a0 a4",
    "a.read b.write b.commit a.write a.rollback": "b1",
    "a.set b.write b.commit a.fail a.rollback": "b1",
    "a.write b.set b.read b.commit a.rollback": "",
    "a.write b.write b.close a.rollback": "",
    "b.write a.write a.commit b.commit": "b0 a1",
    "b.write a.write b.commit a.rollback": "b0",
    "b.write a.read c.write c.commit a.close b.commit": "b0 c2",
    "b.read a.call b.close": "a1",
    "b.read a.raw b.close": "a1",
    "b.call b.close": "",
    "b.read": "",
}
ENTANGLED = [
    "a.write b.write b.commit a.rollback",
    "b.write a.write b.close",
    "b.write a.call b.rollback",
    "b.write a.raw b.rollback",
    "b.write a.lock b.rollback",
    "b.write c.write c.commit b.fail b.rollback",
]


@pytest.mark.parametrize("script", ORDINARY)
def test_a_session_keeps_and_undoes_exactly_its_own_writes(app, script):
    assert (play(app, script), app.effects()) == ([], ORDINARY[script].split())


@pytest.mark.parametrize("script", ENTANGLED)
def test_a_rollback_that_would_undo_another_sessions_work_fails_the_attempt(app, script):
    (error,) = play(app, script)
    assert "would undo the work of both" in str(error)
    assert app.effects() == []


def test_sessions_in_any_order_commit_what_they_would_apart_or_nothing(committing_app):
    app, dice, outcomes = committing_app, random.Random(1), set()
    for _ in range(40):
        actions = ["write", "write", "raw", "read", "commit", "commit", "rollback", "close"]
        steps = [f"{dice.choice('abc')}.{dice.choice(actions)}" for _ in range(10)] + ["b.close", "c.commit"]
        before, pending, committed = len(app.effects()), {name: [] for name in "abc"}, []
        for number, step in enumerate([*steps, "a.commit"]):
            if step[2:] in ("write", "raw"):
                pending[step[0]].append(f"{step[0]}{number}")
            elif step[2:] != "read":
                committed += pending[step[0]] if step[2:] == "commit" else []
                pending[step[0]] = []
        errors = play(app, " ".join(steps))
        assert all("would undo" in str(error) for error in errors), steps
        assert sorted(app.effects()[before:]) == ([] if errors else sorted(committed)), steps
        outcomes.add(bool(errors))
    assert outcomes == {True, False}


def test_a_raw_rollback_past_another_sessions_commit_fails_the_attempt(app):
    def handle(event, session):
        session.execute(text("SAVEPOINT mine"))
        with app.sessions.begin() as own:
            write(own, "committed")
        session.execute(text("ROLLBACK TO mine"))

    assert (len(app.handle(handle)), app.effects()) == (1, [])


def test_the_handlers_own_error_is_not_replaced_by_that_of_its_rollback(app):
    def handle(event, session):
        with app.sessions() as own:
            write(own, "first")
            write(session, "second")
            raise PermanentError

    assert [type(error) for error in app.handle(handle)] == [PermanentError]


@pytest.mark.parametrize("flushed", [False, True])
def test_writes_that_another_session_never_commits_are_not_silently_dropped(app, flushed):
    scoped = scoped_session(app.sessions)

    def handle(event, session):
        scoped.add(Effect(name=f"attempt {event.attempt}"))
        if flushed:
            scoped.flush()
        if event.attempt == 2:
            scoped.commit()

    (error,) = app.handle(handle, attempts=2)
    assert "still had uncommitted writes" in str(error)
    assert app.effects() == ["attempt 2"]


def test_sessions_that_take_turns_for_long_pile_up_no_savepoints(committing_app):
    app, locks = committing_app, []

    def handle(event, session):
        with app.sessions() as reader:
            for number in range(100):
                reader.execute(NAMES.limit(1))
                write(session, number)
                with app.sessions.begin() as own, own.begin_nested():
                    write(own, number)
        held = "SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'transactionid'"
        locks.append(session.scalar(text(held)))

    assert (app.handle(handle), len(app.effects()), locks) == ([], 200, [2])


def test_a_tenants_schema_stays_with_the_session_that_chose_it(app):
    in_tenant = {"schema_translate_map": {None: "tenant"}}

    def handle(event, session):
        with app.sessions.begin() as own:
            own.connection(execution_options=in_tenant)
            own.add(Effect(name="by its connection"))
        with Session(app.engine.execution_options(**in_tenant)) as own, own.begin(), own.begin_nested():
            own.add(Effect(name="by its engine"))
        session.add(Effect(name="handler"))
        assert event.attempt == 2

    assert len(app.handle(handle, attempts=2)) == 1
    assert (app.effects(), app.effects("tenant.effects")) == (["handler"], ["by its connection", "by its engine"])


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_a_local_setting_stays_with_the_session_that_made_it(app, ending):
    show, seen = text("SELECT current_setting('shop.tenant', true) || ' ' || current_setting('search_path')"), []

    def handle(event, session):
        session.execute(text("SELECT set_config('shop.tenant', :tenant, true)"), {"tenant": "it's é"})
        session.execute(text("SET LOCAL search_path = public"))
        with app.sessions() as own:
            own.execute(text("SELECT set_config('shop.tenant', 'other', true)"))
            own.execute(text("SET LOCAL search_path TO tenant"))
            seen.extend(each.scalar(show) for each in (own, session, own))
            write(own, "theirs")
            getattr(own, ending)()
        seen.append(session.scalar(show))
        write(session, "ours")

    assert (app.handle(handle), seen) == ([], ["other tenant", "it's é public"] * 2)
    assert (app.effects(), app.effects("tenant.effects")) == (["ours"], ["theirs"] * (ending == "commit"))


def test_an_independent_write_survives_the_handlers_rollback(app):
    def handle(event, session):
        write(session, "undone")
        with independent(), app.sessions.begin() as own, app.engine.begin() as connection:
            write(own, "session")
            write(connection, "connection")
        raise TimeoutError

    assert [type(error) for error in app.handle(handle)] == [TimeoutError]
    assert app.effects() == ["session", "connection"]


def test_an_external_handlers_sessions_commit_by_themselves(app):
    def handle(event):
        with app.sessions.begin() as own:
            write(own, "kept")
        raise TimeoutError

    assert (len(app.handle(handle, kind="external")), app.effects()) == (1, ["kept"])


def routing(primary, replica, elsewhere=None):
    """As in SQLAlchemy's documentation."""

    class RoutingSession(Session):
        def get_bind(self, mapper=None, clause=None):
            if elsewhere and mapper and mapper.class_ is Effect:
                return elsewhere
            return primary if self._flushing or isinstance(clause, Update | Delete) else replica

    return sessionmaker(class_=RoutingSession)


def test_a_session_that_reads_from_a_replica_works_on_the_primary(rig, engine):
    replica = engine.url.set(database="no_such_database")
    factory = routing(engine, create_engine(replica))
    consumer = rig.consumer(session_factory=factory)

    @consumer.handler(rig.topic, retry=QUICK)
    def handle(event, session):
        session.add(Effect(name="first"))
        seen = [session.scalar(NAMES), session.scalar(select(Effect.__table__.c.name))]
        write(session, f"{seen} {session.scalar(text('SELECT count(*) FROM effects'))}")
        outbox.record(session, "invoices", 1)
        with factory.begin() as own:
            own.add(Effect(name=own.scalar(NAMES)))

    rig.send("a")
    with running(consumer):
        assert rig.wait_for_effects(3) == ["first", "['first', 'first'] 1", "first"]
    assert rig.count("events") == 1


def test_a_router_may_read_from_a_replica_but_not_from_another_database(app, databases):
    replica, other = app.new_engine(), app.new_engine(databases[1])

    def handle(event, session):
        write(session, "first")
        write(session, session.scalar(NAMES))

    assert (app.handle(handle, factory=routing(app.engine, replica)), app.effects()) == ([], ["first"] * 2)
    (error,) = app.handle(handle, factory=routing(app.engine, replica, elsewhere=other))
    assert "only its default engine" in str(error)
