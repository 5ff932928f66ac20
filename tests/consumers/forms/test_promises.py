"""What a database handler is promised, in every form, on a running consumer."""

from collections import Counter
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar

import pytest
from sqlalchemy import make_url

from outbox.consumers import dead_letters
from tests.consumers.forms.forms import FORMS
from tests.consumers.rig import ONCE, QUICK, by_key, message
from tests.support.proxy import Proxy
from tests.support.running import running
from tests.support.waiting import wait_until

pytestmark = pytest.mark.sqlalchemy


@pytest.fixture(params=FORMS)
def form(request, settings):
    with closing(FORMS[request.param](settings)) as form:
        yield form


def swallowing(action):
    def body(db):
        with suppress(Exception):
            action(db)
        with suppress(Exception):
            db.write("after the error")

    return body


def outlasts_its_timeout(db):
    with suppress(BaseException):  # an async handler that ignores its cancellation
        db.sleep(2.2)


def raises_after_a_transaction_of_its_own(db):
    db.write_in_a_transaction_of_its_own("joined")
    raise ValueError


MISTAKES = {
    "raises": lambda db: 1 / 0,
    "raises_after_a_transaction_of_its_own": raises_after_a_transaction_of_its_own,
    "hides_an_sql_error": swallowing(lambda db: db.sql("SELECT 1 / 0")),
    "commits": swallowing(lambda db: db.sql("COMMIT")),
    "rolls_back": swallowing(lambda db: db.sql("ROLLBACK")),
    "writes_elsewhere": swallowing(lambda db: db.write_on_another_connection("apart")),
    "breaks_a_deferred_constraint": lambda db: db.sql("INSERT INTO deferred VALUES (1), (1)"),
    "outlasts_its_timeout": outlasts_its_timeout,
}


def test_a_failed_attempt_leaves_nothing_and_a_good_one_commits_whole(rig, form):
    rig.sql("CREATE TABLE deferred (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    seen_by_listeners = []

    def body(event, db):
        db.write(event.data)
        db.record("invoices", event.data)
        db.after_commit(lambda: seen_by_listeners.append((event.data, rig.effects())))
        if event.data in MISTAKES:
            return MISTAKES[event.data](db)
        with suppress(Exception), db.savepoint():
            db.write("undone")
            db.sql("SELECT 1 / 0")
        return db.write_in_a_transaction_of_its_own("joined")

    consumer = form.consumer(rig.name)
    consumer.handler(rig.topic, retry=ONCE, timeout=2)(form.handler(body))
    rig.send(*MISTAKES, "good")
    with running(consumer):
        dead = {letter.data: letter for letter in rig.wait_for_letters(len(MISTAKES))}
        rig.wait_for_offset(len(MISTAKES) + 1)
    assert dead.keys() == MISTAKES.keys()
    assert "past its timeout" in dead["outlasts_its_timeout"].error
    assert rig.effects() == ["good", "joined"]
    assert seen_by_listeners == [("good", ["good", "joined"])]
    assert (rig.count("processed_events"), rig.count("events")) == (1, 1)


@pytest.mark.parametrize("kind", ["handler", "batch"])
def test_each_event_has_one_effect_in_order_through_copies_retries_and_a_replay(rig, form, kind):
    tenant, is_mended, tenants = ContextVar("tenant"), [], set()

    @contextmanager
    def with_tenant(argument):
        assert tenant.get(None) is None
        tenant.set(type(argument).__name__)
        yield

    def body(argument, db):
        tenants.add(tenant.get())
        for event in argument if kind == "batch" else [argument]:
            db.write(event.data)
            if (event.data == "a1" and event.attempt == 1) or (event.data == "b2" and not is_mended):
                raise ValueError

    consumer = form.consumer(rig.name, middleware=[with_tenant])
    getattr(consumer, kind)(rig.topic, retry=QUICK)(form.handler(body))
    names = [f"{key}{number}" for number in range(5) for key in "abc"]
    rig.send_raw(*rig.send(*names))
    with running(consumer):
        [letter] = rig.wait_for_letters(1)
        rig.wait_for_effects(12)
        assert (letter.data, letter.attempts, rig.effects("b")) == ("b2", 3, ["b0", "b1"])
        is_mended.append(True)
        dead_letters.replay(all=True)
        rig.wait_for_effects(15)
        rig.wait_for_offset(30)
    assert by_key(rig.effects()) == by_key(names)
    assert tenants == {"list" if kind == "batch" else "Event"}


@pytest.mark.parametrize("name", FORMS)
def test_an_outage_in_the_middle_of_a_call_uses_no_attempt(rig, name, caplog):
    calls, url = Counter(), make_url(rig.settings.database_url)
    with Proxy(url.port) as proxy:
        address = url.set(port=proxy.port).render_as_string(hide_password=False)
        form = FORMS[name](rig.settings.model_copy(update={"database_url": address}))

        def body(event, db):
            calls[event.data] += 1
            db.write(event.data)
            if calls[event.data] == 1:
                proxy.cut()
                db.sql("SELECT 1")

        consumer = form.consumer(rig.name)
        consumer.handler(rig.topic, retry=ONCE)(form.handler(body))
        rig.send_raw(message("x", "k"))
        with closing(form), running(consumer):
            wait_until(lambda: "waiting for PostgreSQL" in caplog.text, what="a try to connect again")
            proxy.mend()
            assert rig.wait_for_effects(1) == ["x"]
            rig.wait_for_offset(1)
    assert (calls["x"], rig.count("parked")) == (2, 0)
