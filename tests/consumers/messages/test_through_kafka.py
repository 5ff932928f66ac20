"""Binary headers and the registry's codecs, through a real relay, broker and consumer."""

import pytest

import outbox
from outbox.classes import declarations
from outbox.consumers import PermanentError, RetryPolicy, dead_letters
from outbox.relay import Relay
from outbox.schema_registry import Registry
from tests.consumers.rig import write
from tests.outbox.classes.formats import declared_order
from tests.support import released
from tests.support.registry import stand_in
from tests.support.running import outbox_command, running
from tests.support.waiting import wait_until

BINARY = bytes(range(256))


def test_the_released_relay_holds_a_binary_header_and_ours_delivers_it_intact(rig, engine, spawn):
    attributes = {"content_type": "text/csv", "subject": "7", "dataschema": "urn:shop:1"}
    with engine.begin() as connection:
        outbox.record(connection, rig.topic, b"text", key="other", **attributes)
        outbox.record(connection, rig.topic, b"binary", key=BINARY, headers={"seal": BINARY})
        outbox.record(connection, rig.topic, b"behind", key=BINARY)
    old = spawn("relay", **released.variables())
    [held] = rig.wait_for_letters(1)
    wait_until(lambda: rig.count("pending") == 0)
    old.terminate()
    old.wait(60)
    assert (held.consumer, held.key_bytes, held.header_bytes) == (None, BINARY, {"seal": BINARY})
    assert [message.value() for message in rig.topics.read(rig.topic)] == [b"text"]

    consumer, seen = rig.consumer(), []

    @consumer.external(rig.topic)
    def handle(event):
        seen.append(event)
        if [each.data for each in seen if each.data != b"text"] == [b"binary"]:
            raise PermanentError

    dead_letters.replay(relay=True)
    with running(Relay(rig.settings)), running(consumer):
        [letter] = wait_until(lambda: list(dead_letters.find(consumer=rig.name)))
        assert (letter.key_bytes, letter.header_bytes) == (BINARY, {"seal": BINARY})
        dead_letters.replay(consumer=rig.name)
        wait_until(lambda: len(seen) == 4)
    assert [(each.data, each.header_bytes) for each in seen if each.key_bytes == BINARY] == [
        *[(b"binary", {"seal": BINARY})] * 2,
        (b"behind", {}),
    ]
    assert [{name: getattr(each, name) for name in attributes} for each in seen if each.key == "other"] == [attributes]
    audit = outbox_command(rig.settings, "audit")
    assert audit.returncode == 0, audit.stdout + audit.stderr


@pytest.fixture
def server():
    with stand_in() as server:
        yield server


def test_a_registry_outage_pauses_the_handler_and_kills_no_event(rig, engine, server, request):
    kind, order = declared_order(registry := Registry(server.url), "avro", rig.topic)
    request.addfinalizer(lambda: declarations.pop(kind))
    registry.prepare()
    server.fault = 503, b""
    with engine.begin() as connection:
        outbox.record_many(connection, map(order, range(10)))
    consumer = rig.consumer()
    quick = RetryPolicy(attempts=1, initial=0.05)

    @consumer.batch(kind, retry=quick, breaker=3)
    def handle(events, session):
        for event in events:
            write(session, f"{event.data.order_id}/{event.attempt}")

    with running(Relay(rig.settings)), running(consumer):
        letter = rig.wait_for_letters(3, "retrying")[0]
        assert (letter.attempts, letter.error_class.rpartition(".")[2]) == (0, "RegistryUnavailableError")
        server.fault = None
        assert sorted(rig.wait_for_effects(10)) == [f"{number}/1" for number in range(10)]
    assert rig.letters() == []
