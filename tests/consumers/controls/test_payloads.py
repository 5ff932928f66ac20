"""A dead letter that is replayed with another payload."""

import json

import psycopg
import pytest

import outbox
from outbox import OutboxError
from outbox.consumers import Event, controls, dead_letters
from outbox.relay import Relay
from tests.consumers.controls.support import PROMPT, dead_letters_of
from tests.consumers.rig import message, write
from tests.support.running import outbox_command, running
from tests.support.waiting import wait_until


def test_a_mended_payload_runs_once_in_its_place_and_the_original_is_kept(rig, tmp_path):
    consumer = rig.consumer()

    @consumer.handler(rig.topic)
    def handle(event: Event[str], session):
        write(session, event.data)

    broken = {"key": "a", "value": b'{"cut', "headers": {"id": "first"}}
    structured = {"specversion": "1.0", "id": "second", "source": "s", "type": "t", "data": 2}
    wrapped = {"key": "a", "value": json.dumps(structured), "headers": {"content-type": "application/cloudevents+json"}}
    rig.send_raw(broken, wrapped, message("a3", "a"))
    (tmp_path / "mended").write_text('"a2"\n')
    with running(consumer, tuning=PROMPT):
        rig.wait_for_offset(3)
        for payload, advice in {b"": "empty", b'{"still cut': "is not", b'"\xff"': "is not"}.items():
            with pytest.raises(OutboxError, match=advice):
                controls.replay_with("first", payload)
        controls.replay_with("first", '"a1"', dry_run=True)
        assert rig.count("original_payloads") == 0
        replayed = outbox_command(rig.settings, "dead", "replay", "second", "--data", tmp_path / "mended")
        assert "1 of them wait behind" in replayed.stdout
        rig.send_raw(wrapped)  # a copy, which still cannot be decoded
        rig.wait_for_offset(4)
        controls.replay_with("first", "1")
        wait_until(lambda: [it.payload for it in rig.letters()] == [b"1"])
        controls.replay_with("first", '"a1"')
        rig.send_raw(broken)
        rig.wait_for_offset(5)
        assert rig.wait_for_effects(3) == ["a1", "a2", "a3"]
    assert (rig.count("parked"), *map(controls.original_payload, ["first", "second"])) == (0, b'{"cut', b"2")
    assert controls.history()[0].details == {"letters": 1, "ids": ["first"], "new_payload_bytes": 4}
    with pytest.raises(OutboxError, match="No dead letter"):
        controls.replay_with("first", '"again"')


def test_an_event_that_kafka_refused_is_published_with_its_new_payload_before_its_followers(rig):
    small = rig.topics.create(config={"max.message.bytes": "2000"})
    with psycopg.connect(rig.settings.database_url) as app:
        large, _ = (outbox.record(app, small, data, key="k") for data in ("x" * 5000, "second"))
    with running(Relay(rig.settings)):
        rig.wait_for_letters(1)
        controls.replay_with(large, '"first"')
        wait_until(lambda: rig.count("sent") == 2)
    assert [it.value() for it in rig.topics.read(small)] == [b'"first"', b'"second"']
    assert json.loads(controls.original_payload(large)) == "x" * 5000


def test_a_replay_in_many_steps_is_one_entry_in_the_log(settings, sql):
    dead_letters_of(sql, "c", 30)
    dead_letters.replay(all=True, rate=200)
    [entry] = controls.history()
    assert (entry.details["letters"], sql("SELECT count(*) > 1 FROM outbox.actions")) == (30, [(True,)])
