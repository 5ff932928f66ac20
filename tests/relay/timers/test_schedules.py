"""One event for each schedule and instant, with a trace, whatever happens to the relays."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

import outbox
from outbox.consumers import PermanentError
from outbox.db.connection import DatabaseConnection
from outbox.relay import Relay
from outbox.relay.timers import cron
from outbox.relay.timers.timers import Timers
from outbox.relay.tuning import Tuning
from tests.consumers.rig import NEVER_SOON, write
from tests.relay.ledger import changed
from tests.support.running import outbox_command, running
from tests.support.timed import publish
from tests.support.waiting import wait_until

EACH_SECOND, YEARLY = "* * * * * *", "0 0 1 1 *"
INSTANTS = "SELECT (headers ->> 'ce_scheduledfor')::timestamptz FROM outbox.events ORDER BY 1"


def scheduled(settings, topic, cron=EACH_SECOND, **options):
    return changed(settings, schedules={"tick": {"cron": cron, "topic": topic, **options}})


def go_back(ledger, span):
    """As if no relay had run for that long."""
    ledger.sql("UPDATE outbox.schedules SET reached = reached - %(span)s", {"span": span})


def standing(settings, *arguments):
    return json.loads(outbox_command(settings, "schedules", "--json", *arguments).stdout)


@pytest.mark.long
def test_frozen_and_killed_relays_fire_each_instant_once(settings, ledger, topics, spawn, tmp_path):
    topic, brisk, config = topics.create(3), changed(settings, lease_seconds=1), tmp_path / "outbox.toml"
    config.write_text(f'[schedules.tick]\ncron = "{EACH_SECOND}"\ntopic = "{topic}"\nmissed = "all"\ndata.n = 1\n')

    def more_runs():
        before = ledger.count("sent")
        wait_until(lambda: ledger.count("sent") >= before + 2)

    first = spawn("relay", "--config", str(config), settings=brisk)
    more_runs()
    second = spawn("relay", "--config", str(config), settings=brisk)
    for fault in (first.freeze, first.thaw, second.end):
        fault()
        more_runs()
    first.end()
    instants = [instant for (instant,) in ledger.sql(INSTANTS)]
    assert {later - earlier for earlier, later in pairwise(instants)} == {timedelta(seconds=1)}
    arrivals = [(dict(each.headers())["ce_scheduledfor"].decode(), each.value()) for each in topics.read(topic)]
    firsts = [(datetime.fromisoformat(instant), value) for instant, value in dict.fromkeys(arrivals)]
    assert firsts == [(instant, b'{"n":1}') for instant in instants[: len(firsts)]]


def test_the_database_refuses_a_second_event_for_an_instant(settings, ledger):
    settings = scheduled(settings, "t", YEARLY, missed="all")

    def catch_up():
        with DatabaseConnection(settings) as connection:
            Timers(connection, cron.read(settings), settings, Tuning()).catch_up()

    catch_up()
    for _ in range(2):  # the second time, even the schedule's own row has forgotten
        ledger.sql("UPDATE outbox.schedules SET reached = date_trunc('year', now(), 'UTC') - interval '30 months'")
        with ThreadPoolExecutor(4) as pool:
            for racer in [pool.submit(catch_up) for _ in range(4)]:
                racer.result()
        assert (ledger.count("events"), ledger.count("pending"), ledger.count("schedule_runs")) == (3, 3, 3)


@pytest.mark.parametrize(("missed", "fired", "skipped"), [("once", 1, 2499), ("all", 2500, 0), ("skip", 0, 2500)])
def test_after_every_relay_was_down_the_catch_up_rule_applies_and_counts(
    settings, ledger, topics, missed, fired, skipped
):
    far_from_now = f"0 {(ledger.sql('SELECT now()')[0][0].astimezone(UTC).hour + 12) % 24} * * *"
    topic = topics.create()
    settings = scheduled(settings, topic, far_from_now, missed=missed)
    publish(settings)
    assert not ledger.count("events")  # a new schedule has missed nothing
    go_back(ledger, timedelta(hours=2500 * 24))
    publish(settings)
    assert (len(topics.read(topic)), standing(settings)[0]["skipped"]) == (fired, skipped)
    assert sum(run["skipped"] for run in standing(settings, "tick")) == skipped


def test_new_times_have_missed_nothing(settings, ledger):
    publish(scheduled(settings, "t", YEARLY))
    go_back(ledger, timedelta(days=800))
    publish(scheduled(settings, "t", "0 0 2 1 *", missed="all"))
    assert not ledger.count("events")


def test_runs_never_overlap_and_a_dead_one_does_not_stop_the_next(settings, ledger, rig):
    consumer, alone, seen = rig.consumer(), threading.Lock(), []

    @consumer.external(rig.topic, type="tock")
    def run(event):
        seen.append((event.scheduled_for, alone.acquire(blocking=False)))
        time.sleep(0.05)
        alone.release()
        if len(seen) == 2:
            raise PermanentError

    settings = scheduled(settings, rig.topic, type="tock", missed="all")
    publish(settings)
    go_back(ledger, timedelta(seconds=6))
    publish(settings)
    publish(changed(settings, schedules={}))  # that relay may have fired another run as it stopped
    with running(consumer):
        rig.wait_for_offset(ledger.count("events"))
    assert seen == [(instant, True) for (instant,) in ledger.sql(INSTANTS)]
    assert [run["outcome"] for run in standing(settings, "tick", "--runs", "99")[-3:]] == [
        "processed",
        "dead",
        "processed",
    ]


def test_runs_may_overlap_if_asked(settings, ledger, rig):
    consumer, together = rig.consumer(), threading.Barrier(3)
    consumer.external(rig.topic)(lambda event: together.wait(30))
    settings = scheduled(settings, rig.topic, YEARLY, missed="all", overlap=True)
    publish(settings)
    ledger.sql("UPDATE outbox.schedules SET reached = date_trunc('year', now(), 'UTC') - interval '30 months'")
    publish(settings)
    with running(consumer):
        rig.wait_for_offset(3)
    assert consumer.counts.processed == 3


def test_a_run_that_kafka_refuses_does_not_stop_the_next(settings, ledger, topics):
    topic = topics.create(config={"max.message.bytes": "2048"})
    with running(Relay(scheduled(settings, topic, data="x" * 5000))):
        wait_until(lambda: ledger.count("held", "state = 'dead'"))
        topics.alter(topic, {"max.message.bytes": "20000"})
        wait_until(lambda: ledger.count("sent"))
    assert not ledger.count("held", "holds")


def test_a_schedule_is_overdue_until_it_succeeds_and_when_no_relay_fires_it(settings, ledger, rig):
    def summary():
        (found,) = standing(settings)
        return found["outcome"], found["overdue"]

    settings = scheduled(settings, rig.topic, YEARLY)
    publish(settings)
    assert summary() == (None, False)
    ledger.sql("UPDATE outbox.schedules SET reached = reached - interval '400 days'")
    publish(settings)
    ledger.sql("UPDATE outbox.schedule_runs SET overdue_at = now() + interval '1 hour'")
    assert summary() == ("sent", False)
    ledger.sql("UPDATE outbox.schedule_runs SET overdue_at = now()")
    assert summary() == ("sent", True)
    assert "OVERDUE" in outbox_command(settings, "schedules").stdout

    publish(scheduled(settings, rig.topic, YEARLY, success="sent"))
    assert summary() == ("sent", False)
    publish(settings)
    consumer = rig.consumer()
    consumer.external(rig.topic)(lambda event: None)
    with running(consumer):
        rig.wait_for_offset(1)
    assert summary() == ("processed", False)
    rig.sql("INSERT INTO outbox.subscriptions (consumer, topic, type) VALUES ('stopped', %s, '')", rig.topic)
    assert summary() == ("not handled yet", True)
    ledger.sql("UPDATE outbox.subscriptions SET type = 'another' WHERE consumer = 'stopped'")

    ledger.sql("UPDATE outbox.schedules SET overdue_at = now()")
    assert summary() == ("processed", True)
    assert outbox_command(settings, "schedules", "tick", "--forget").returncode == 0
    assert standing(settings) == []


def test_a_bad_schedule_stops_the_relay_and_not_the_application(settings, ledger):
    broken = {"OUTBOX_SCHEDULES": json.dumps({"nightly": {"cron": "0 25 * * *", "topic": "t"}})}
    ended = outbox_command(settings, "relay", **broken)
    assert (ended.returncode, "Schedule 'nightly': cron: bad hour" in ended.stderr) == (1, True)
    outbox.configure(**settings.model_dump() | {"schedules": json.loads(broken["OUTBOX_SCHEDULES"])})
    assert ledger.record("t", "k")


def test_a_relay_with_other_settings_does_not_make_the_active_one_lose_an_instant(settings, ledger, topics):
    topic = topics.create()
    with running(Relay(scheduled(settings, topic, missed="all"))):
        for _ in range(2):
            before = ledger.count("events")
            wait_until(lambda before=before: ledger.count("events") >= before + 2)
            publish(scheduled(settings, topic, YEARLY))
    assert {later - earlier for (earlier,), (later,) in pairwise(ledger.sql(INSTANTS))} == {timedelta(seconds=1)}


def test_skipping_is_no_success_and_runs_that_still_have_time_are_no_failure(settings, ledger, topics):
    often = scheduled(settings, topics.create(), missed="all", overdue_after="1h")
    publish(often)
    go_back(ledger, timedelta(seconds=150))
    publish(often)
    assert not standing(often)[0]["overdue"]
    ledger.sql("DELETE FROM outbox.schedule_runs")
    yearly = scheduled(settings, "t", "0 0 1 7 *", missed="skip")
    publish(yearly)
    go_back(ledger, timedelta(days=800))
    publish(yearly)
    assert standing(yearly)[0]["overdue"]


def test_a_run_that_has_outlived_its_handler_does_not_stop_the_next(rig):
    before, after = rig.consumer(), rig.consumer()
    before.external(rig.topic, retry=NEVER_SOON)(lambda event: 1 / 0)
    after.handler(rig.topic, type="new")(lambda event, session: write(session, event.data))
    rig.send("run1", type="old", scheduledfor="2030-01-01T00:00:00Z")
    rig.send("run2", type="new", scheduledfor="2030-01-02T00:00:00Z")
    with running(before):
        rig.wait_for_offset(2)
    assert [letter.holds_key for letter in rig.letters("retrying")] == [True]
    rig.sql("UPDATE outbox.parked SET next_attempt_at = now(); UPDATE outbox.parked_keys SET due_at = now()")
    with running(after):
        assert rig.wait_for_effects(1) == ["run2"]
    assert [letter.error_class for letter in rig.letters()] == ["NoHandler"]
