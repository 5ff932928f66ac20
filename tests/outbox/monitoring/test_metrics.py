"""/metrics, /livez and /readyz."""

import threading
from datetime import UTC, datetime

import pytest

import outbox
from outbox.consumers.intake import poller
from outbox.consumers.tuning import Tuning as ConsumerTuning
from outbox.monitoring import metrics
from outbox.monitoring.snapshot import Snapshot, TopicState
from outbox.relay import Relay
from outbox.relay.reading import reader
from outbox.relay.tuning import Tuning as RelayTuning
from tests.consumers.rig import QUICK
from tests.relay.ledger import changed, database_proxy
from tests.support.operating import Port, age
from tests.support.running import running
from tests.support.waiting import wait_until


def test_waits_and_durations_are_histograms_whose_labels_come_from_code(rig, ledger, port):
    consumer = rig.consumer()
    consumer.handler(rig.topic, type="filler", retry=QUICK)(lambda event, session: 1 / (event.attempt - 1))
    for number in range(3):
        ledger.record(rig.topic, f"customer-{number}", {}, type="filler")
    ledger.record(rig.topic, "customer-9", {}, type="made-from-data")
    age(rig.sql, "events", "recorded_at", "100 s")
    with (
        Port.reserved() as relay_port,
        running(Relay(changed(rig.settings, metrics_port=relay_port))),
        running(consumer, settings=changed(rig.settings, metrics_port=port)),
    ):
        wait_until(lambda: port.metric("outbox_handler_duration_seconds_count") == 6)
        wait_until(lambda: relay_port.metric("outbox_published_events_total", topic=rig.topic) == 4)
        for source, name, count in ((relay_port, "publish", 4), (port, "handler", 3)):
            buckets = [source.metric(f"outbox_{name}_wait_seconds_bucket", le=bound) for bound in ("60.0", "3600.0")]
            assert buckets == [0, count]
        outcomes = ("processed", "failures", "unmatched")
        assert [port.metric("outbox_consumer_events_total", outcome=each) for each in outcomes] == [3, 3, 1]
        wait_until(lambda: relay_port.metric("outbox_consumer_lag_messages", consumer=rig.name) == 0)
        text = port.scrape() + relay_port.scrape()
        assert port.probe("/other") == 404
    assert ("customer" in text, "made-from-data" in text) == (False, False)
    assert port.get("/metrics") is None


def test_topic_labels_are_bounded_and_the_worst_keep_their_names():
    topics = [TopicState(f"t{number}", backlog=1, oldest_unsent_seconds=number) for number in range(1000)]
    snapshot = Snapshot(datetime.now(UTC), None, topics, [], [], [], None)
    families = {
        family.name: {s.labels.get("topic"): s.value for s in family.samples} for family in metrics.gauges(snapshot)
    }
    backlog, oldest = families["outbox_backlog_events"], families["outbox_oldest_unsent_seconds"]
    assert (len(backlog), sum(backlog.values()), oldest["t999"], oldest["(other)"]) == (251, 1000, 999, 749)

    meter = metrics.RelayMeter(lambda: snapshot)
    for topic in topics:
        meter.published(topic.name, [0.1])
    assert meter.registry.get_sample_value("outbox_published_events_total", {"topic": "(other)"}) == 750


def test_a_standby_is_healthy(settings, ledger, kafka, port):
    with running(Relay(settings)):
        wait_until(ledger.leader)
        with running(standby := Relay(changed(settings, metrics_port=port))):
            wait_until(lambda: port.probe("/readyz") == 200)
            assert (port.probe("/livez"), standby.progress.leading) == (200, False)
            wait_until(lambda: port.metric("outbox_relay_processes") == 2)


def test_without_the_database_a_relay_is_alive_and_not_ready(settings, kafka, port):
    with database_proxy(changed(settings, metrics_port=port)) as (proxy, through), running(Relay(through)):
        wait_until(lambda: port.probe("/readyz") == 200)
        proxy.cut()
        wait_until(lambda: port.probe("/readyz") == 503 and port.metric("outbox_database_up") == 0)
        assert (port.probe("/livez"), port.metric("outbox_relay_active")) == (200, None)
        proxy.mend()
        wait_until(lambda: port.probe("/readyz") == 200 and port.metric("outbox_database_up") == 1)


@pytest.mark.parametrize("service", ["relay", "consumer"])
def test_a_process_whose_loop_has_stopped_is_not_alive(rig, port, monkeypatch, service):
    settings, going = changed(rig.settings, metrics_port=port), threading.Event()
    owner, step = (reader.Reader, "_read") if service == "relay" else (poller.Poller, "_regulate")
    plain = getattr(owner, step)
    monkeypatch.setattr(owner, step, lambda self: going.wait(120) and plain(self))
    consumer = rig.consumer()
    consumer.handler(rig.topic)(lambda event, session: None)
    relay, impatient = Relay(settings, tuning=RelayTuning(livez_patience=2)), ConsumerTuning(livez_patience=2)
    with running(relay) if service == "relay" else running(consumer, settings=settings, tuning=impatient):
        try:
            thread = "outbox-reader" if service == "relay" else "outbox-poller"
            wait_until(lambda: (answer := port.get("/livez")) is not None and thread in answer.text)
            assert (port.probe("/livez"), port.probe("/readyz")) == (503, 503)
        finally:
            going.set()
        wait_until(lambda: port.probe("/livez") == 200 and port.probe("/readyz") == 200)


def test_a_port_that_is_taken_is_an_error_that_names_the_fix(settings, kafka, port):
    with running(Relay(taken := changed(settings, metrics_port=port))):
        port.scrape()
        with pytest.raises(outbox.ConfigurationError, match="its own metrics_port"):
            Relay(taken).run()
