"""A trace from record() to the handler, and what the logs may say."""

import json
import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sqlalchemy import make_url

import outbox
from outbox import tracing, wire
from outbox.relay import Relay
from tests.consumers.rig import QUICK
from tests.relay.ledger import changed
from tests.support.running import environment, outbox_command, running
from tests.support.waiting import wait_until


@pytest.fixture
def spans(monkeypatch):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # the public setter works once in a process
    return lambda name="": [span for span in exporter.get_finished_spans() if span.name.startswith(name)]


@pytest.mark.parametrize("kind", ["handler", "external"])
def test_a_trace_runs_from_record_into_every_attempt(rig, ledger, spans, kind):
    consumer, tracer = rig.consumer(), trace.get_tracer("app")

    def work(event):
        with tracer.start_as_current_span("charge", record_exception=False, set_status_on_exception=False):
            assert event.attempt == 3, event.data

    async def call(event):
        work(event)

    getattr(consumer, kind)(rig.topic, retry=QUICK)(call if kind == "external" else lambda event, session: work(event))
    with tracer.start_as_current_span("request") as request:
        event_id = ledger.record(rig.topic, "k", "a secret")
    with running(Relay(rig.settings)), running(consumer):
        wait_until(lambda: len(spans("process")) == 3)

    [created], attempts = spans("create"), spans("process")
    assert {span.context.trace_id for span in spans()} == {request.get_span_context().trace_id}
    assert [span.parent.span_id for span in attempts] == [created.context.span_id] * 3
    assert [span.parent.span_id for span in spans("charge")] == [span.context.span_id for span in attempts]
    assert [(span.attributes["outbox.attempt"], span.attributes.get("error.type")) for span in attempts] == [
        (1, "AssertionError"),
        (2, "AssertionError"),
        (3, None),
    ]
    assert attempts[0].attributes["messaging.message.id"] == event_id
    assert "secret" not in "".join(span.to_json() for span in spans())


def test_a_batch_links_to_the_trace_of_each_event_and_a_broken_header_is_ignored(rig, ledger, spans):
    consumer = rig.consumer()
    consumer.batch(rig.topic)(lambda events, session: None)
    for key in "ab":
        ledger.record(rig.topic, key, {})
    ledger.record(rig.topic, "c", {}, headers={"traceparent": "garbage"})
    with running(Relay(rig.settings)):
        ledger.drained()
    with running(consumer):
        rig.wait_for_offset(3)
    related = [link.context for span in spans("process") for link in span.links] + [s.parent for s in spans("process")]
    assert {each.span_id for each in related if each} == {span.context.span_id for span in spans("create")[:2]}


def test_tracing_never_pushes_an_event_over_the_size_limit(settings, ledger, spans):
    outbox.configure(**settings.model_dump() | {"max_event_bytes": 1000})
    ledger.record("t", "k", bytes(1000 - wire.FRAMING - len("outbox" + "t" + "k")))
    ledger.record("t", "k", b"")
    assert ledger.sql("SELECT headers IS NULL FROM outbox.events ORDER BY id") == [(True,), (False,)]


def test_with_no_sdk_nothing_is_added_or_imported(settings, ledger):
    ledger.record("t", "k")
    assert (tracing.is_on(), ledger.count("events", "headers IS NULL")) == (False, 1)
    program = """
import os, sys, outbox, psycopg
outbox.record(psycopg.connect(os.environ["OUTBOX_DATABASE_URL"]), "t", {})
print([name for name in sys.modules if name.startswith(("opentelemetry", "prometheus", "confluent"))])"""
    ended = subprocess.run([sys.executable, "-c", program], env=environment(settings), capture_output=True, text=True)
    assert ended.stdout == "[]\n", ended.stderr


def test_json_logs_have_one_object_to_a_line_even_for_the_last_error(settings, kafka, spawn, sql):
    relay = spawn("relay", "--log-format", "json")
    wait_until(lambda: "is active" in relay.log)
    relay.terminate()
    relay.wait(60)
    sql("DROP SCHEMA outbox CASCADE")
    failed = outbox_command(settings, "relay", OUTBOX_LOG_FORMAT="json")
    lines = [json.loads(line) for line in (relay.log + failed.stderr).splitlines()]
    assert {frozenset(line) for line in lines} == {frozenset(("time", "level", "logger", "message"))}
    assert (failed.returncode, lines[-1]["level"], "outbox migrate" in lines[-1]["message"]) == (1, "ERROR", True)


def test_no_password_appears_in_any_output(settings, kafka, spawn, port):
    password = make_url(settings.database_url).password
    sasl = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN", "sasl.username": "u"}
    secrets = {"OUTBOX_KAFKA": json.dumps(sasl | {"sasl.password": "kafka-hunter2"})}
    wrong = changed(settings, database_url=settings.database_url.replace(password, "wrong-hunter2"))

    relay = spawn("relay", "--metrics-port", str(port), **secrets)
    outputs = [port.scrape(), port.get("/readyz").text]
    for each in (settings, wrong):
        ended = outbox_command(each, "status", "--json", **secrets)
        outputs += [ended.stdout, ended.stderr]
    everything = "".join([*outputs, outbox_command(wrong, "relay").stderr, relay.log])

    assert ("authentication failed" in everything, "outbox_kafka_up 0" in everything) == (True, True)
    assert ("hunter2" in everything, password in everything) == (False, False)
