"""Which instants a schedule fires, worked out with no database."""

import time
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

import outbox
from outbox.relay import Relay
from outbox.relay.timers.cron import Schedule

AMSTERDAM = ZoneInfo("Europe/Amsterdam")
SPRING, AUTUMN = datetime(2027, 3, 28, 1, tzinfo=UTC), datetime(2027, 10, 31, 1, tzinfo=UTC)
MINUTE, HOUR, DAY = timedelta(minutes=1), timedelta(hours=1), timedelta(days=1)


def fired(cron, start, end, **options):
    """As a relay would, which starts again from the last instant each time."""
    schedule, instants = Schedule(cron=cron, topic="t", timezone="Europe/Amsterdam", **options), []
    while (start := next(schedule.instants(start))) < end:
        instants.append(start)
    return instants


def local(instants):
    return [each.astimezone(AMSTERDAM).strftime("%d %H:%M%z") for each in instants]


def test_fixed_times_fire_once_through_both_clock_changes():
    assert local(fired("0 8 * * SUN", SPRING - 8 * DAY, SPRING + DAY)) == ["21 08:00+0100", "28 08:00+0200"]
    assert local(fired("0 8 * * SUN", AUTUMN - 8 * DAY, AUTUMN + DAY)) == ["24 08:00+0200", "31 08:00+0100"]
    daily = "30 2 * * *"
    assert local(fired(daily, SPRING - DAY, SPRING + DAY)) == ["27 02:30+0100", "28 03:00+0200", "29 02:30+0200"]
    assert local(fired(daily, AUTUMN - DAY, AUTUMN + 2 * DAY)) == ["31 02:30+0200", "01 02:30+0100"]
    assert local(fired(daily, AUTUMN + MINUTE, AUTUMN + 2 * DAY)) == ["01 02:30+0100"]  # loaded in the repeated hour
    assert local(fired("15 30 2 * * *", SPRING - HOUR, SPRING + HOUR)) == ["28 03:00+0200"]
    assert local(fired("15,45 30 2 * * *", AUTUMN - HOUR, AUTUMN + HOUR)) == ["31 02:30+0200"] * 2


@pytest.mark.parametrize("change", [SPRING, AUTUMN])
@pytest.mark.parametrize(("cron", "interval"), [("*/15 * * * *", 15 * MINUTE), ("*/20 * * * * *", MINUTE / 3)])
def test_an_interval_has_no_gap_and_no_double(change, cron, interval):
    instants = fired(cron, change - 3 * HOUR, change + 3 * HOUR)
    assert {later - earlier for earlier, later in pairwise(instants)} == {interval}


@pytest.mark.parametrize("zone", ["Australia/Lord_Howe", "America/Santiago", "Europe/Amsterdam"])
@pytest.mark.parametrize(
    ("cron", "matches"),
    [
        ("*/15 3-5 * * *", lambda time: time.hour in (3, 4, 5)),
        ("45 * * * *", lambda time: time.minute == 45),
        ("*/30 0,2,23 * * *", lambda time: time.hour in (0, 2, 23) and time.minute in (0, 30)),
    ],
)
def test_an_interval_fires_whenever_the_local_clock_matches_however_that_changes(zone, cron, matches):
    start, schedule = datetime(2027, 3, 1, tzinfo=UTC), Schedule(cron=cron, topic="t", timezone=zone)
    quarters = [start + n * 15 * MINUTE for n in range(1, 96 * 250)]
    for expected in (each for each in quarters if matches(each.astimezone(schedule.timezone))):
        assert next(schedule.instants(start)) == expected
        start = expected


def test_the_default_zone_is_utc_whatever_the_hosts(monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    time.tzset()
    try:
        assert next(Schedule(cron="0 2 * * *", topic="t").instants(SPRING)) == SPRING + HOUR
    finally:
        monkeypatch.undo()
        time.tzset()


@pytest.mark.parametrize(
    ("missed", "late", "runs", "skipped"),
    [
        ("once", 30 * MINUTE, [3], [1, 2]),
        ("all", 30 * MINUTE, [1, 2, 3], []),
        ("skip", 30 * MINUTE, [], [1, 2, 3]),
        ("skip", MINUTE / 2, [3], [1, 2]),
    ],
)
def test_the_catch_up_rule(missed, late, runs, skipped):
    step = Schedule(cron="0 * * * *", topic="t", missed=missed).step(SPRING, SPRING + 3 * HOUR + late)
    assert [(run.scheduled_for - SPRING) / HOUR for run in step.runs] == runs
    assert [(run.scheduled_for - SPRING) / HOUR for run in step.skipped] == skipped
    assert (step.reached, step.following.scheduled_for) == (SPRING + 3 * HOUR, SPRING + 4 * HOUR)


@pytest.mark.parametrize("offset", [420, "7m", "PT7M", "00:07:00"])
def test_an_offset_delays_the_run_and_not_the_instant_that_it_is_for(offset):
    schedule = Schedule(cron="0 * * * *", topic="t", offset=offset, missed="skip")
    assert not schedule.step(SPRING, SPRING + HOUR + 6 * MINUTE).runs
    assert [run.scheduled_for for run in schedule.step(SPRING, SPRING + HOUR + 7 * MINUTE).runs] == [SPRING + HOUR]


def test_a_nickname_fires_in_the_schedules_zone_and_a_span_may_be_spelt_out():
    assert local(fired("@daily", SPRING - DAY, SPRING + DAY)) == ["28 00:00+0100", "29 00:00+0200"]
    assert local(fired("@Weekly", SPRING - 6 * DAY, SPRING + DAY)) == ["28 00:00+0100"]
    schedule = Schedule(cron="@hourly", topic="t", offset="15 min", overdue_after="2H")
    assert (schedule.offset, schedule.overdue_after) == (15 * MINUTE, 2 * HOUR)


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ({"cron": "61 * * * *"}, "cron: bad minute"),
        ({"cron": "@reboot"}, "five fields, or one of @hourly"),
        ({"cron": "0 0 31 2 *"}, "cron: "),
        ({"cron": 5}, "cron: "),
        ({"timezone": "Europe/Amsterdm"}, "'Europe/Amsterdm' is not a known zone"),
        ({"timezone": "Europe"}, "not a known zone"),
        ({"timezone": "../etc"}, "not a known zone"),
        ({"topic": "no spaces"}, "not a legal topic"),
        ({"data": {"x": float("nan")}}, "NaN"),
        ({"offset": -1}, "offset: "),
        ({"offset": "soon"}, "offset: write a number and a unit"),
        ({"missed": "never"}, "'once', 'all' or 'skip'"),
        ({"time_zone": "UTC"}, "Did you mean timezone"),
    ],
)
def test_a_mistake_stops_the_start_with_the_schedules_name(table, complaint):
    settings = outbox.configure(schedules={"nightly": {"cron": "0 2 * * *", "topic": "t"} | table})
    with pytest.raises(outbox.ConfigurationError, match=f"^Schedule 'nightly': .*{complaint}"):
        Relay(settings)
