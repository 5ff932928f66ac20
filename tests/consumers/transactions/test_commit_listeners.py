"""`after_commit` listeners run at most once, after the real COMMIT, and never for work that was rolled back."""

import contextvars

import pytest
from sqlalchemy import ForeignKey, event, text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship, scoped_session, sessionmaker

from outbox.consumers.transactions.sqlalchemy_sync import SessionTransactions
from tests.consumers.rig import write
from tests.consumers.transactions.test_one_effect import Effect

pytestmark = [pytest.mark.sqlalchemy, pytest.mark.filterwarnings("error::sqlalchemy.exc.SAWarning")]


@pytest.fixture
def announced(app):
    """What the usual pair of listeners has announced, of the names that `queue` was given."""
    names = []
    event.listen(app.sessions, "after_commit", lambda session: names.extend(session.info.pop("queued", ())))
    event.listen(app.sessions, "after_rollback", lambda session: session.info.get("queued", []).clear())
    return names


def queue(session, name):
    write(session, name)
    session.info.setdefault("queued", []).append(name)


def test_each_committed_write_is_announced_once_and_only_after_the_handler(app, announced):
    def handle(event, session):
        queue(session, "first")
        session.commit()
        with app.sessions.begin() as own, own.begin_nested():
            queue(own, "joined")
        queue(session, "second")
        session.commit()
        with session.begin_nested():
            queue(session, "undone")
        session.rollback()
        queue(session, "last")
        assert announced == []

    assert (app.handle(handle), announced) == ([], ["first", "joined", "second", "last"])
    assert app.effects() == announced


@pytest.mark.parametrize("failure", ["raises", "fails at COMMIT"])
@pytest.mark.parametrize("is_the_factory", [False, True])
def test_nothing_of_a_failed_attempt_is_announced_then_or_later(app, announced, failure, is_the_factory):
    scoped = scoped_session(app.sessions)

    def handle(event, session):
        queue(scoped, f"attempt {event.attempt}")
        scoped.commit()
        if event.attempt == 1:
            session.execute(text("INSERT INTO deferred VALUES (1), (1)"))
            assert failure != "raises"

    errors = app.handle(handle, attempts=2, factory=scoped if is_the_factory else None)
    assert (len(errors), announced, app.effects()) == (1, ["attempt 2"], ["attempt 2"])


@pytest.mark.parametrize("ending", ["commit", "rollback", "flush"])
def test_a_listener_that_the_handler_adds_runs_once_for_the_attempt_that_commits(app, ending):
    calls = []

    def handle(message, session):
        write(session, "a")
        event.listen(session, "after_commit", lambda _: calls.append(message.attempt))
        getattr(session, ending)()
        assert message.attempt == 2

    assert len(app.handle(handle, attempts=2, factory=scoped_session(app.sessions))) == 1
    assert calls == ([] if ending == "rollback" else [2])


def test_a_listener_finds_objects_info_and_context_as_they_were_at_its_commit(app):
    tenant, seen, shared = contextvars.ContextVar("tenant"), [], []
    factory = sessionmaker(app.engine, info={"shared": shared})

    @event.listens_for(factory, "after_commit")
    def look(session):
        effect = session.info.pop(session.get_transaction())
        seen.append((effect.name, effect.n > 0, effect in session, session.info["step"], tenant.get()))
        session.info["shared"].append(effect.name)

    def handle(event, session):
        for step in (1, 2):
            session.add(effect := Effect(name=f"row {step}"))
            session.info.update({session.get_transaction(): effect, "step": step})
            token = tenant.set(f"tenant {step}")
            session.commit()
            tenant.reset(token)

    assert app.handle(handle, factory=factory) == []
    assert seen == [(f"row {step}", True, True, step, f"tenant {step}") for step in (1, 2)]
    assert shared == ["row 1", "row 2"]


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    lines: Mapped[list["Line"]] = relationship(back_populates="order")


class Line(Base):
    __tablename__ = "lines"
    id: Mapped[int] = mapped_column(primary_key=True)
    order_id: Mapped[int] = mapped_column(ForeignKey("orders.id"))
    order: Mapped[Order] = relationship(back_populates="lines")


def test_a_listener_can_follow_the_relationships_that_were_loaded(app):
    Base.metadata.create_all(app.engine)
    seen = []

    def handle(_, session):
        session.add(order := Order(lines=[Line(), Line()]))
        event.listen(session, "after_commit", lambda _: seen.extend(line.order is order for line in order.lines))

    assert (app.handle(handle), seen) == ([], [True, True])


def test_listeners_see_committed_rows_commit_by_themselves_and_outlive_each_others_errors(committing_app):
    engine = committing_app.new_engine(pool_size=1, max_overflow=0, pool_timeout=5)
    factory, others = sessionmaker(engine), sessionmaker(engine)
    event.listen(factory, "after_commit", lambda _: 1 / 0)

    @event.listens_for(factory, "after_commit")
    def follow_up(_):
        with others.begin() as own:
            write(own, f"saw {committing_app.effects()}")

    with SessionTransactions(engine, factory).begin() as transaction:
        transaction.claim("%(one)s::text", {"one": 1})
        with transaction.handling() as (session,):
            write(session, "a")
        transaction.commit()
        assert [type(error) for error in transaction.run_commit_listeners()] == [ZeroDivisionError]
        assert transaction.run_commit_listeners() == []
    assert committing_app.effects() == ["a", "saw ['a']"]


def test_listeners_of_a_session_on_another_database_run_at_its_own_commit(app, databases):
    factory, calls = sessionmaker(app.new_engine(databases[1])), []
    event.listen(factory, "after_commit", lambda _: calls.append("listener"))

    def handle(event, session):
        with factory.begin() as own:
            write(own, "elsewhere")
        calls.append("handler")
        raise TimeoutError

    assert (len(app.handle(handle)), calls) == (1, ["listener", "handler"])
