"""One list, in Python and on the command line."""

import json
import os
import time
from datetime import UTC, datetime, timedelta

import pytest

import outbox
from outbox.consumers import Consumer, PermanentError, dead_letters
from outbox.relay import Relay
from tests.consumers.rig import ONCE, distinct_keys, message, write
from tests.support.running import outbox_command, running
from tests.support.waiting import wait_until


def breakable(rig, broken, *, name=None, **options):
    consumer = Consumer(name or rig.name)

    @consumer.handler(rig.topic, retry=ONCE, breaker=None, **options)
    def handle(event, session):
        if event.data in broken:
            raise (KeyError if event.type == "paid" else ValueError)(f"no {event.data} at 100%")
        write(session, f"{name or ''}{event.data}")

    return consumer


def dead(rig, *arguments, code=0):
    result = outbox_command(rig.settings, "dead", *arguments)
    assert result.returncode == code, result.stderr
    assert "Traceback" not in result.stderr
    return json.loads(result.stdout) if "--json" in arguments else result.stdout + result.stderr


def test_replay_reaches_only_the_consumer_that_failed_and_releases_the_key_in_order(rig):
    broken, other = {"a1"}, f"{rig.name}-other"
    sent = rig.send("a1", "a2", "a3")
    with running(breakable(rig, broken)), running(breakable(rig, (), name=other)):
        rig.wait_for_offset(3)
        (listed,) = dead(rig, "list", "--json")
        expected = {"id": sent[0]["headers"]["ce_id"], "consumer": rig.name, "topic": rig.topic, "key": "a"}
        assert listed.items() >= (expected | {"attempts": 1, "error": "ValueError: no a1 at 100%"}).items()
        broken.clear()
        assert "Would replay 1 dead letter." in dead(rig, "replay", "--all", "--dry-run")
        assert len(rig.letters()) == 1
        assert "Replayed 1 dead letter." in dead(rig, "replay", listed["id"])
        rig.wait_for_effects(6)
    assert (rig.effects("a"), len(rig.effects(other))) == (["a1", "a2", "a3"], 3)
    assert len(rig.topics.read(rig.topic)) == 3
    assert dead(rig, "list", "--json") == []


def test_discarding_keeps_a_record_releases_the_key_and_outlasts_a_redelivery(rig):
    broken = {"a1"}
    sent = rig.send("a1", "a2")
    with running(breakable(rig, broken)):
        rig.wait_for_offset(2)
        broken.clear()
        assert "Discarded 1" in dead(rig, "discard", "--consumer", rig.name)
        rig.send_raw(sent[0])
        rig.wait_for_offset(3)
        assert rig.wait_for_effects(1) == ["a2"]
    assert [(letter.data, letter.error_class) for letter in rig.letters("discarded")] == [("a1", "ValueError")]
    assert dead_letters.replay(all=True).changed == 0


def test_skipped_dead_letters_of_one_key_replay_from_the_oldest(rig):
    broken = {"a1", "a2", "a4"}
    rig.send("a1", "a2", "a3", "a4")
    with running(breakable(rig, broken, on_dead="skip")):
        rig.wait_for_offset(4)
        broken.clear()
        assert dead_letters.replay(topic=rig.topic).changed == 3
        assert rig.wait_for_effects(4) == ["a3", "a1", "a2", "a4"]


def test_a_replay_from_the_middle_of_a_key_waits_for_its_head_and_says_so(rig):
    rig.send("a1")
    rig.send_raw({"value": b"{", "key": "a", "headers": {"ce_id": "second"}})
    with running(breakable(rig, {"a1"})):
        rig.wait_for_letters(2)
    assert "1 of them wait behind an earlier dead letter" in dead(rig, "replay", "second")


def test_each_filter_selects_and_a_predicate_can_refuse(rig):
    names = distinct_keys(4)
    sent = rig.send(*names[:3], type="placed") + rig.send(names[3], type="paid")
    with running(breakable(rig, set(names))):
        rig.wait_for_offset(4)
    rig.sql("UPDATE outbox.parked SET changed_at = now() - interval '3 hours' WHERE key = 'k0-'")

    def found(**selection):
        return sorted(letter.data for letter in dead_letters.find(**selection))

    assert found(type="paid") == found(error="keyerror") == found(ids=[sent[3]["headers"]["ce_id"]]) == names[3:]
    assert found(since=timedelta(hours=2)) == found(since=datetime.now(UTC) - timedelta(hours=2)) == names[1:]
    assert found(error="100%") == found(topic=rig.topic, consumer=rig.name) == names
    assert found(error="n_ k") == found(error="'\0") == found(consumer="x") == found(relay=True) == found(ids=[]) == []
    assert len(dead(rig, "list", "--json", "--since", "2h", "--type", "placed", "--error", "value")) == 2

    steps = []
    report = dead_letters.replay(all=True, validate=lambda it: it.data < "k2", progress=lambda *at: steps.append(at))
    assert (report.selected, report.changed, report.rejected, steps[-1]) == (4, 2, 2, (4, 4))
    assert found() == names[2:]


@pytest.mark.long
def test_a_large_replay_is_paged_paced_and_ends_though_its_events_die_again(rig):
    consumer = rig.consumer()

    @consumer.external(rig.topic)
    def fail(event):
        raise PermanentError

    rig.send(*distinct_keys(600))
    with running(consumer):
        rig.wait_for_offset(600)
        assert "There are more" in dead(rig, "list")
        started = time.monotonic()
        assert dead_letters.replay(all=True, rate=500).changed == 600
        assert time.monotonic() - started >= 575 / 500
        wait_until(lambda: consumer.counts.dead == 1200)


def test_the_relays_dead_letters_are_in_the_same_list_and_replay_in_order(rig, engine):
    small = rig.topics.create(config={"max.message.bytes": "2000"})
    with engine.begin() as connection:
        payloads = {"a": os.urandom(5000), "b": os.urandom(5000)}
        ids = {key: outbox.record(connection, small, big, key=key, headers={"h": "v"}) for key, big in payloads.items()}
        for key in "ab":
            outbox.record(connection, small, b"after", key=key)
    rig.send("c1")
    with running(Relay()), running(breakable(rig, {"c1"})):
        rig.wait_for_letters(3)
        listed = dead(rig, "list", "--json")
        assert sorted((each["key"], each["consumer"]) for each in listed) == [("a", None), ("b", None), ("c", rig.name)]
        (letter,) = dead_letters.find(ids=[ids["a"]])
        assert (letter.payload, letter.headers, letter.error_class) == (payloads["a"], {"h": "v"}, "MSG_SIZE_TOO_LARGE")
        assert "payload_base64" in dead(rig, "show", str(ids["a"]))

        rig.topics.alter(small, {"max.message.bytes": "100000"})
        dead(rig, "discard", str(ids["b"]))
        assert dead(rig, "replay", "--relay", "--json")["changed"] == 1
        wait_until(lambda: rig.count("sent") == 3)
    published = [(each.key(), each.value()) for each in rig.topics.read(small)]
    assert sorted(published, key=lambda each: each[0]) == [(b"a", payloads["a"]), (b"a", b"after"), (b"b", b"after")]
    assert [letter.id for letter in rig.letters("discarded")] == [str(ids["b"])]


def test_event_text_stays_text_in_the_terminal(rig):
    hostile = "\x1b[2J[red]\r\n\x9b\u202e"
    rig.send_raw(message(hostile, hostile, id="the-id", type=hostile))
    with running(breakable(rig, {hostile})):
        rig.wait_for_letters(1)
    table, details = dead(rig, "list"), dead(rig, "show", "the-id")
    assert len(table.splitlines()) == 2
    assert "ValueError" in details
    assert "raise (KeyError" in details
    for output in (table, details):
        assert r"\x1b[2J[red]\r" in output
        assert output.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["replay"], "--all"),
        (["discard", "--consumer", ""], "--consumer is empty"),
        (["discard", "no-such-id"], "No dead letter matches no-such-id"),
        (["list", "--since", "yesterday"], "such as 2h"),
        (["list", "--state", "gone"], "retrying"),
        (["replay", "--all", "--rate", "0"], "above 0"),
    ],
)
def test_a_mistaken_command_names_its_fix(rig, arguments, fix):
    assert fix in dead(rig, *arguments, code=1)


@pytest.mark.parametrize("selection", [{}, {"consumer": None}, {"ids": None}, {"topics": "orders"}])
def test_python_changes_nothing_without_a_selection(settings, selection):
    with pytest.raises(outbox.OutboxError, match="select"):
        dead_letters.discard(**selection)


def test_the_last_possible_deadline_is_listed_in_any_time_zone(rig, monkeypatch):
    monkeypatch.setenv("PGTZ", "Europe/Berlin")
    rig.send("a1", deadline="9999-12-31T23:59:59Z")
    with running(breakable(rig, {"a1"})):
        assert rig.wait_for_letters(1)[0].deadline.year == 9999
