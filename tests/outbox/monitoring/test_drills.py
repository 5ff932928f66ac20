"""Break a running system. The metric, the alert and the status line must appear, and clear after the mend."""

from contextlib import ExitStack

import pytest

from outbox.consumers import PermanentError
from outbox.relay import Relay
from tests.consumers.rig import write
from tests.relay.ledger import changed
from tests.support.operating import Port, age, value
from tests.support.prometheus import firing
from tests.support.running import outbox_command, running
from tests.support.waiting import wait_until


class System:
    def __init__(self, rig, ledger, stack):
        self.rig, self.ledger, self.poisoned = rig, ledger, False
        self.relay_port, self.consumer_port = (stack.enter_context(Port.reserved()) for _ in range(2))
        self.relay = stack.enter_context(ExitStack())
        consumer = rig.consumer()
        consumer.handler(rig.topic)(self._handle)
        stack.enter_context(running(consumer, settings=changed(rig.settings, metrics_port=self.consumer_port)))
        self.start_relay()
        self.order()
        self.wait_until_healthy()

    def _handle(self, event, session):
        if self.poisoned:
            raise PermanentError("poison")
        write(session, event.data)

    def start_relay(self):
        self.relay.enter_context(running(Relay(changed(self.rig.settings, metrics_port=self.relay_port))))
        self.relay_port.scrape()

    def order(self, *, waited="0 s"):
        event_id = self.ledger.record(self.rig.topic, "customer", self.rig.count("events"))
        age(self.rig.sql, "events", "recorded_at", waited, f"id = '{event_id}'")

    def scrape(self):
        return "".join(page.text for port in (self.consumer_port, self.relay_port) if (page := port.get("/metrics")))

    def scrape_when(self, name, holds):
        return wait_until(lambda: holds(value(text := self.scrape(), name)) and text, what=name)

    def status(self):
        return outbox_command(self.rig.settings, "status", "--max-age", "30")

    def probes(self, path):
        return [port.probe(path) for port in (self.relay_port, self.consumer_port)]

    def wait_until_healthy(self):
        events = self.rig.count("events")
        assert self.rig.wait_for_effects(events) == [str(number) for number in range(events)]
        wait_until(lambda: self.probes("/readyz") == [200, 200])
        self.scrape_when("outbox_consumer_lag_messages", lambda lag: lag == 0)
        wait_until(lambda: not firing(text := self.scrape(), text), what="the alerts to clear")
        ended = self.status()
        assert (ended.returncode, ended.stdout.partition("\n")[0]) == (0, "Nothing needs attention.")


@pytest.fixture
def system(rig, ledger):
    with ExitStack() as stack:
        yield System(rig, ledger, stack)


def test_stopping_the_relay(system):
    before = system.scrape()
    system.relay.close()
    system.order(waited="31 s")

    during = system.scrape_when("outbox_oldest_unsent_seconds", lambda seconds: seconds > 30)
    assert (value(during, "outbox_relay_active"), value(during, "outbox_backlog_events")) == (0, 1)
    assert firing(before, during) == {"OutboxRelayAbsent", "OutboxUnsentEvents"}
    ended = system.status()
    assert (ended.returncode, "No relay is active" in ended.stdout, "has an event unsent" in ended.stdout) == (
        1,
        True,
        True,
    )

    system.start_relay()
    system.wait_until_healthy()


@pytest.mark.long
def test_stopping_the_broker(system, kafka):
    before = system.scrape()
    kafka.stop(kill=True)
    try:
        system.order(waited="31 s")
        during = system.scrape_when("outbox_kafka_up", lambda up: up == 0)
        assert firing(before, during) == {"OutboxBrokerUnreachable", "OutboxUnsentEvents"}
        assert (system.probes("/livez"), system.probes("/readyz")) == ([200, 200], [503, 503])
        ended = system.status()
        assert (ended.returncode, "! No broker answers" in ended.stdout) == (1, True)
    finally:
        kafka.start()
    system.wait_until_healthy()


def test_poisoning_a_handler(system):
    before, name = system.scrape(), system.rig.name
    system.poisoned = True
    system.order()
    system.order()

    during = system.scrape_when("outbox_consumer_waiting_events", lambda waiting: waiting == 1)
    assert (value(during, "outbox_consumer_dead_letters"), value(during, "outbox_consumer_held_keys")) == (1, 1)
    assert "OutboxDeadLetters" in firing(before, during)
    assert f"! Consumer {name} has 1 dead letter, and 1 held key." in system.status().stdout

    system.poisoned = False
    assert outbox_command(system.rig.settings, "dead", "replay", "--consumer", name).returncode == 0
    system.wait_until_healthy()
