"""An event is a dead letter only for its own fault. For any other, it waits, and the relay gives the true cause."""

import confluent_kafka
import pytest

from outbox.console.doctor import grants
from outbox.db.connection import DatabaseConnection
from outbox.errors import ConfigurationError, OutboxError
from outbox.relay import Relay
from outbox.relay.buffer.planning import Request
from outbox.relay.lease import Lease
from outbox.relay.reading import pending, visibility
from tests.console.doctor.support import new_role
from tests.support.running import outbox_command, running
from tests.support.waiting import wait_until

TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


class Traced(confluent_kafka.Producer):
    """As ddtrace's wrapper does, it looks for the headers and the callback by name, and sets them by name."""

    def produce(self, *arguments, **named):
        headers, report = named.setdefault("headers", {}), named.get("on_delivery")
        headers["traceparent"] = headers["dd-pathway-ctx-base64"] = "the tracer's"
        named["on_delivery"] = lambda error, message: report(error, message)
        super().produce(*arguments, **named)


def test_under_a_tracers_wrapper_events_go_out_with_their_own_headers(settings, ledger, topics, monkeypatch):
    monkeypatch.setattr(confluent_kafka, "Producer", Traced)
    topic = topics.create()
    for data in (b"full", b"", None):
        ledger.record(topic, "a", data, headers={"traceparent": TRACE})
    with running(Relay(settings)):
        ledger.drained()
    messages = ledger.check(topics, topic)
    assert [each.value() for each in messages] == [b"full", b"", None]
    for headers in (dict(each.headers()) for each in messages):
        assert (headers["traceparent"], headers["dd-pathway-ctx-base64"]) == (TRACE.encode(), b"the tracer's")


@pytest.mark.parametrize(
    ("when", "error", "told"),
    [
        ("before", TypeError("no argument is named key"), r"TypeError at .*test_blame.py:\d+: no argument is named"),
        ("after", ValueError("cannot parse secret"), "ValueError at .*test_blame.py"),
        ("in the report", KeyError("secret"), "raised KeyError"),
    ],
)
def test_a_failing_client_stops_the_relay_and_blames_no_event(settings, ledger, topics, monkeypatch, when, error, told):
    def fail(now):
        if now == when:
            raise error

    class Failing(confluent_kafka.Producer):
        def produce(self, *arguments, on_delivery, **named):
            fail("before")
            super().produce(*arguments, on_delivery=lambda *it: fail("in the report") or on_delivery(*it), **named)
            fail("after")

    monkeypatch.setattr(confluent_kafka, "Producer", Failing)
    ledger.fill(topics.create(), 5)
    with pytest.raises(OutboxError, match=told) as raised, running(Relay(settings)) as relay:
        wait_until(lambda: relay.progress.connected and not relay.progress.serving, 20)
    assert "secret" not in str(raised.value)
    assert (ledger.count("pending"), ledger.held()) == (5, {})


@pytest.fixture
def role(settings, sql):
    """The name and the settings of a role with a relay's grants."""
    name, login = new_role(settings, sql)
    sql("".join(grants.statements(grants.NEEDS[grants.Role.RELAY], "outbox", name)))
    return name, login


def test_a_relay_that_cannot_see_the_backlog_does_not_call_it_drained(ledger, role):
    ledger.fill("orders", 5)
    ledger.sql("ALTER TABLE outbox.pending ENABLE ROW LEVEL SECURITY")
    ended = outbox_command(role[1], "relay", "--once")
    assert ended.returncode == 1
    assert "Row-level security can hide rows of outbox.pending" in ended.stderr


def test_events_hidden_from_a_running_relay_wait_until_a_policy_shows_them(ledger, topics, role, spawn):
    (name, login), topic = role, topics.create()
    relay = spawn("relay", settings=login)
    wait_until(ledger.is_asleep)
    ledger.sql("ALTER TABLE outbox.events ENABLE ROW LEVEL SECURITY")
    ledger.fill(topic, 5)
    assert relay.wait(20) == 1
    assert f"can hide rows of outbox.events from the relay's role, {name}" in relay.log
    assert (ledger.count("pending"), ledger.held()) == (5, {})
    ledger.sql(f'CREATE POLICY relay ON outbox.events TO "{name}" USING (true); DELETE FROM outbox.lease')
    with running(Relay(login)):
        ledger.drained()
    ledger.check(topics, topic)


def test_a_page_never_passes_a_hidden_event_off_as_deleted(ledger, role):
    event_id, lease = ledger.record("orders", "a"), Lease("test", 60)
    ledger.sql("ALTER TABLE outbox.events ENABLE ROW LEVEL SECURITY")
    with DatabaseConnection(role[1]) as connection:
        lease.acquire(connection)
        pending.discover(connection, 0)
        with pytest.raises(ConfigurationError, match="Row-level security"):
            pending.pages(connection, lease, [Request("orders", 0, 0, 10, 1000, [])])
        ledger.sql("ALTER TABLE outbox.events DISABLE ROW LEVEL SECURITY")
        with pytest.raises(visibility.EventsReappeared):
            visibility.require_deleted(connection, [event_id])


def test_only_policies_that_let_every_row_through_are_accepted(ledger, role):
    name, login = role
    steps = [
        ("ALTER TABLE outbox.held ENABLE ROW LEVEL SECURITY", False),
        ("CREATE POLICY tenant ON outbox.held USING (topic = 'orders')", False),
        ("CREATE POLICY others ON outbox.held TO pg_monitor USING (true)", False),
        ("CREATE POLICY reads ON outbox.held FOR SELECT USING (true)", False),
        ("CREATE POLICY everything ON outbox.held USING (true)", True),
        ("CREATE POLICY narrow ON outbox.held AS RESTRICTIVE USING (holds)", False),
        (f'ALTER ROLE "{name}" BYPASSRLS', True),
    ]
    for change, is_accepted in steps:
        ledger.sql(change)
        with DatabaseConnection(login) as connection:
            if is_accepted:
                visibility.require_all_rows(connection)
            else:
                with pytest.raises(ConfigurationError, match=r"outbox\.held"):
                    visibility.require_all_rows(connection)
