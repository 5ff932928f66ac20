"""Headers from outbox.configure, binary headers, CloudEvents' optional attributes, and what a decoder sees."""

from contextvars import ContextVar

import pytest

import outbox
from outbox import ConfigurationError, InvalidEventError, Message, wire
from outbox.consumers import Consumer
from outbox.message import prepare
from outbox.settings import current

BINARY = bytes(range(256))


def test_configured_headers_are_added_to_every_event_and_the_callers_win(session, events):
    tenant = ContextVar("tenant", default=None)
    outbox.configure(headers=lambda: {"tenant": tenant.get(), "app": "shop"})
    outbox.record(session, "t", 1)
    tenant.set("acme")
    outbox.record_many(session, [Message("t", 2), Message("t", 3, headers={"tenant": "own"})])
    outbox.configure(headers=None)
    outbox.record(session, "t", 4)
    assert [event.headers for event in events.recorded()] == [
        {"app": "shop"},
        {"app": "shop", "tenant": "acme"},
        {"app": "shop", "tenant": "own"},
        {},
    ]


def test_the_function_and_the_settings_outlast_each_others_calls(settings, session, events):
    outbox.configure(headers=lambda: {"a": "b"})
    assert current() is settings
    outbox.configure(database_url=settings.database_url, source="/other")
    outbox.record(session, "t", 1)
    events.assert_recorded(headers={"a": "b"})


@pytest.mark.parametrize(
    ("returned", "error"),
    [({"ce_id": "x"}, "configure.*reserved"), ({"a": 1}, "configure.*text"), ({"a": "x" * 2**20}, "size limit")],
)
def test_an_event_is_refused_rather_than_recorded_without_them(session, events, returned, error):
    outbox.configure(headers=lambda: returned)
    with pytest.raises(InvalidEventError, match=error):
        outbox.record(session, "t", 1)
    events.assert_not_recorded()


def test_headers_must_be_a_plain_function():
    async def later(): ...

    for wrong in ({"a": "b"}, later):
        with pytest.raises(ConfigurationError, match="plain function"):
            outbox.configure(headers=wrong)


def test_bytes_and_attributes_survive_being_parked(session, events):
    consumer, seen = Consumer("binary"), []

    @consumer.external("t")
    def handle(event):
        seen.append(event)
        assert event.attempt == 2

    attributes = {"content_type": "text/csv; charset=utf-8", "subject": "é/7", "dataschema": "urn:shop:1"}
    outbox.record(session, "t", b"a,b", key=BINARY, headers={"bin": BINARY, "utf8": "é\0".encode()}, **attributes)
    recorded = events.assert_recorded(key=BINARY, headers={"bin": BINARY}, **attributes)
    events.deliver(consumer)
    assert len(seen) == 2
    for event in (recorded, *seen):
        assert {name: getattr(event, name) for name in attributes} == attributes
        assert (event.key_bytes, event.data, event.headers["utf8"]) == (BINARY, b"a,b", "é\0")
        assert event.header_bytes["bin"] == BINARY
        assert event.header_bytes.keys() == event.headers.keys()


def test_json_may_have_a_json_content_type_of_its_own(session, events):
    outbox.record(session, "t", {"a": 1}, content_type="application/vnd.shop.v2+json")
    events.assert_recorded(data={"a": 1}, content_type="application/vnd.shop.v2+json")


def test_every_attribute_counts_towards_the_size(settings):
    def size(**options):
        return prepare(Message("t", b"", **options), settings)[2] - prepare(Message("t", b""), settings)[2]

    assert size(content_type=wire.BYTES + "xx") == 2
    assert size(subject="é") == wire.FRAMING_PER_HEADER + len(wire.SUBJECT) + 2
    assert size(headers={"a": BINARY}) == wire.FRAMING_PER_HEADER + 1 + 256


def test_a_decoder_gets_the_topic_and_headers_only_if_it_requires_them(session, events):
    consumer, seen = Consumer("decoders"), {}
    decoders = {
        "two": lambda raw, context: (context.topic, context.headers["v"], context.headers["ce_type"]),
        "optional": lambda raw, encoding="ascii": raw.decode(encoding),
        "method": bytes.decode,
        "builtin": int,
    }
    for name, decode in decoders.items():
        consumer.external("t", type=name, decode=decode)(lambda event: seen.update({event.type: event.data}))
        outbox.record(session, "t", b"12", type=name, headers={"v": b"\xff"})
    events.deliver(consumer)
    assert seen == {"two": ("t", b"\xff", b"two"), "optional": "12", "method": "12", "builtin": 12}
