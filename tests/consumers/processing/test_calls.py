"""One call leaves nothing behind for the next, and a slow one uses an attempt whoever ends it."""

from contextvars import ContextVar

import pytest
from sqlalchemy import make_url
from sqlalchemy.orm import Session

import outbox
from outbox.testing import watch
from tests.consumers.processing.test_retries import register
from tests.consumers.rig import ONCE, write
from tests.support.running import running
from tests.support.waiting import wait_until

tenant = ContextVar("tenant", default="nobody")


def note_and_set(seen):
    def check(event):
        seen.append(tenant.get())
        tenant.set(event.data)

    return check


@pytest.mark.parametrize("kind", ["handler", "external", "async"])
def test_each_call_has_a_fresh_context(rig, kind):
    seen = []
    rig.send("a1", "a2", "a3")
    with running(register(rig.consumer(concurrency=1), kind, rig, note_and_set(seen))):
        rig.wait_for_effects(3)
    assert seen == ["nobody"] * 3


def test_each_call_has_a_fresh_context_under_the_test_plugin(rig, engine):
    seen = []
    with Session(engine) as session, watch(session) as events:
        for name in ("a1", "a2"):
            outbox.record(session, rig.topic, name, key="a")
        events.deliver(register(rig.consumer(), "handler", rig, note_and_set(seen)))
    assert seen == ["nobody"] * 2


@pytest.mark.parametrize("setting", ["idle_in_transaction_session_timeout", "transaction_timeout"])
def test_a_call_that_the_servers_own_limit_ends_uses_an_attempt_and_is_not_repeated_for_free(rig, setting):
    if not rig.sql("SELECT 1 FROM pg_settings WHERE name = %s", setting):
        pytest.skip("transaction_timeout came with PostgreSQL 17")
    rig.sql(f"ALTER DATABASE {make_url(rig.settings.database_url).database} SET {setting} = '2s'")
    consumer, calls = rig.consumer(), []

    @consumer.handler(rig.topic, retry=ONCE)
    def slow(event, session):
        calls.append(pid := session.connection().exec_driver_sql("SELECT pg_backend_pid()").scalar())
        wait_until(lambda: not rig.sql("SELECT 1 FROM pg_stat_activity WHERE pid = %s", pid))
        write(session, event.data)

    rig.send("a1")
    with running(consumer):
        [letter] = rig.wait_for_letters(1)
    assert (len(calls), letter.error_class) == (1, "HandlerTimeout")
    assert setting in letter.error
