"""Different messages are never silently one, and a broken clock makes no dead letters. Real copies have one effect."""

import json
from datetime import UTC, datetime, timedelta

import pytest

import outbox
from outbox.consumers import dead_letters
from outbox.consumers.messages.envelope import Envelope
from tests.consumers.processing.test_retries import failing, make_due, register
from tests.consumers.rig import NEVER_SOON, writer
from tests.support.running import outbox_command, running


def about(customer, data, **headers):
    return {"value": json.dumps(data), "key": customer, "headers": {"id": customer, **headers}}


@pytest.mark.parametrize("kind", ["handler", "batch", "external"])
def test_another_message_under_the_same_id_is_a_dead_letter_and_a_copy_of_either_is_not(rig, kind):
    rig.send_raw(*(about("c-1", data) for data in ("a1", "a1", "a2", "a2", "a3")))
    with running(register(rig.consumer(), kind, rig, failing({}))):
        rig.wait_for_offset(5)
        assert rig.effects() == ["a1"]
        assert [(it.data, it.error_class) for it in rig.letters()] == [("a2", "ConflictingId"), ("a3", "ConflictingId")]
        assert "ignore_id_header" in rig.letters()[0].error
        dead_letters.replay(all=True)
        assert rig.wait_for_effects(3) == ["a1", "a2", "a3"]
        rig.send_raw(about("c-1", "a2"))
        rig.wait_for_offset(6)
    assert (rig.effects(), rig.letters()) == (["a1", "a2", "a3"], [])


def test_it_is_told_from_a_parked_message_too_and_even_if_it_does_not_decode(rig):
    rig.send_raw(about("c-1", "a1"), about("c-1", "a2"), about("c-1", None) | {"value": "not json"})
    with running(writer(rig, failing({"a1"}), retry=NEVER_SOON)):
        rig.wait_for_offset(3)
    assert [(it.data, it.attempts) for it in rig.letters("retrying")] == [("a1", 1)]
    assert [it.error_class for it in rig.letters()] == ["ConflictingId"] * 2


def test_a_row_from_before_digests_matches_any_content(rig):
    rig.sql("INSERT INTO outbox.processed_events VALUES (now(), now(), 'c-1', %s, %s)", rig.name, f"#id:{rig.topic}")
    rig.send_raw(about("c-1", "a1"))
    with running(writer(rig)):
        rig.wait_for_offset(1)
    assert (rig.effects(), rig.letters()) == ([], [])


def test_with_the_header_ignored_each_message_is_an_event_of_its_type_and_keeps_its_identity_when_parked(rig):
    outbox.configure(**rig.settings.model_dump() | {"ignore_id_header": [rig.topic]})
    rig.send_raw(*(about("c-1", data, type="changed") for data in ("a1", "a2", "a2")))
    with running(writer(rig, failing({"a1"}), type="changed", retry=NEVER_SOON)):
        rig.wait_for_offset(3)
    make_due(rig)
    with running(writer(rig, type="changed")):
        assert rig.wait_for_effects(3) == ["a1", "a2", "a2"]


def test_messages_whose_time_is_the_year_one_are_still_handled_after_pruning(rig):
    rig.send("a1", time="0001-01-01T00:00:00Z")
    with running(writer(rig)):
        rig.wait_for_offset(1)
        rig.sql("""UPDATE outbox.processed_events
            SET processed_at = processed_at - interval '31d', event_time = event_time - interval '31d'""")
        outbox_command(rig.settings, "prune")
        assert rig.count("processed_events") == 0
        rig.send("a2", time="0001-01-01T00:00:00Z")
        rig.wait_for_offset(2)
    assert (rig.effects(), rig.letters()) == (["a1", "a2"], [])


@pytest.mark.parametrize("told", [None, b"1970-01-01T00:00:00Z", b"1999-12-31T23:59:59Z", b"yesterday"])
def test_an_implausible_time_gives_way_to_kafkas_timestamp_and_that_to_the_arrival(told):
    def time_of(timestamp):
        return Envelope("t", 0, 0, None, timestamp, {"ce_time": told}, b"").time

    before = datetime.now(UTC)
    assert time_of(1_700_000_000_000) == datetime.fromtimestamp(1_700_000_000, UTC)
    assert all(before <= time_of(timestamp) < before + timedelta(hours=1) for timestamp in (-1, 0, 1_700_000_000))


def test_a_rewind_after_ignoring_the_header_repeats_nothing_that_was_handled_under_it(rig):
    rig.send_raw(*(about("c-1", data) for data in ("a1", "a2", "a3")))
    with running(writer(rig)):
        rig.wait_for_offset(3)
        dead_letters.replay(all=True, validate=lambda letter: letter.data == "a2")
        rig.wait_for_effects(2)
    outbox.configure(**rig.settings.model_dump() | {"ignore_id_header": [rig.topic]})
    rig.send_raw(about("c-1", "a1"))
    rig.move_offset(0)
    with running(writer(rig)):
        rig.wait_for_offset(4)
    assert (rig.effects(), [letter.data for letter in rig.letters()]) == (["a1", "a2", "a1"], ["a3"])
