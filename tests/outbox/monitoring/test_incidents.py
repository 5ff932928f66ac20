"""No gap is silent: what `outbox status` and the metrics make of incidents, positions and unhandled types."""

import pytest

from outbox.incidents import IncidentKind
from outbox.monitoring import metrics
from outbox.monitoring.collector import take_snapshot
from outbox.monitoring.problems import problems
from tests.console.audit.test_audit import delete_records
from tests.console.dashboard.dashboard import Failures
from tests.support.operating import (
    add_incident,
    add_unhandled_type,
    consumer_snapshot,
    move_group,
    set_position,
    status,
    subscribe,
)
from tests.support.running import outbox_command


def losses(rig):
    it = consumer_snapshot(rig)
    return it.lag, [(each.kind, each.first_offset, each.last_offset, each.id) for each in it.incidents]


def test_each_kind_is_a_problem_with_its_place_and_fix_or_else_a_note(settings, sql):
    ids = {kind: add_incident(sql, kind, 100, 199, subject="order.paid", events=7) for kind in IncidentKind}
    overtaken = add_incident(sql, "type read back", 300, 399, subject="order.paid", events=7, overtaken=3)
    unknown = add_incident(sql, "of a later release", 100, 199)

    shown = status(settings)

    found = {each["incident"]: each for each in shown["problems"]}
    notes = {ids[kind] for kind in ("group ahead", "group moved back", "type read back")}
    assert {each["incident"] for each in shown["notes"]} == notes
    assert found.keys() == {*ids.values(), overtaken, unknown} - notes
    for kind in ("removed", "log truncated", "topic recreated", "not reread", "type missed"):
        assert "offsets 100 to 199 in partition 0 of orders" in found[ids[kind]]["text"]
        rewind = "outbox consumer seek billing --topic orders --partition 0 --to 100"
        assert (rewind if kind in ("not reread", "type missed") else "audit --repair") in found[ids[kind]]["fix"]
    assert all(f"--dismiss {each}" in found[each]["fix"] for each in found.keys() - {unknown})
    assert "For 3 keys" in found[overtaken]["text"]
    assert "raised 7 times" in found[ids["listener failed"]]["text"]


def test_an_incident_fails_status_until_it_is_dismissed_and_a_note_never_does(settings, sql):
    gap = add_incident(sql, "type missed", 5, 9, subject="paid\x1b[2J{who}")
    note = add_incident(sql, "group ahead", 1, 4)
    for flags in ([], ["--json", "--max-age", "600"]):
        ended = outbox_command(settings, "status", *flags)
        assert (ended.returncode, gap in ended.stdout, "\x1b" in ended.stdout) == (1, True, False)

    mistyped = outbox_command(settings, "status", "--dismiss", gap[:-1])
    assert (mistyped.returncode, "No incident has the id" in mistyped.stderr) == (1, True)
    assert "offsets 5 to 9" in outbox_command(settings, "status", "--dismiss", gap).stdout
    ended = outbox_command(settings, "status")
    assert (ended.returncode, ended.stdout.splitlines()[0]) == (0, "Nothing needs attention.")
    assert f"Note {note}" in ended.stdout


def test_the_metric_has_the_range_of_a_partitions_problems(settings, sql):
    for kind, first in (("removed", 10), ("removed", 30), ("group ahead", 0)):
        add_incident(sql, kind, first, first + 9)
    families = {family.name: family.samples for family in metrics.gauges(take_snapshot(settings))}
    labels = {"consumer": "billing", "topic": "orders", "partition": "0", "kind": "removed", "offsets": "10-39"}
    assert [(it.labels, it.value) for it in families["outbox_incidents"]] == [(labels, 2)]
    assert [families[f"outbox_consumer_{name}"][0].value for name in ("incidents", "notes")] == [2, 1]


def test_events_set_aside_untried_fail_status_and_other_dead_letters_do_not(settings, engine, sql):
    Failures(engine, settings).add("a")
    assert outbox_command(settings, "status").returncode == 0
    sql("UPDATE outbox.parked SET error_class = 'ConflictingId'")
    ended = outbox_command(settings, "status")
    assert (ended.returncode, "without calling a handler" in ended.stdout) == (1, True)


def test_the_lag_counts_from_the_lower_of_the_position_and_the_groups_offset(rig):
    subscribe(rig)
    rig.send(*(f"a{number}" for number in range(10)))
    set_position(rig, 4)
    assert losses(rig) == (6, [])
    move_group(rig, 10)
    assert losses(rig) == (6, [])
    move_group(rig, 1)
    assert losses(rig) == (9, [])
    delete_records(rig.topics, rig.topic, 3)  # the database has the effects of these
    assert losses(rig) == (7, [])


@pytest.mark.parametrize("place", [set_position, move_group])
def test_what_kafka_no_longer_has_is_a_problem_before_the_consumer_has_met_it(rig, place):
    subscribe(rig)
    rig.send(*(f"a{number}" for number in range(10)))
    delete_records(rig.topics, rig.topic, 6)
    place(rig, 12)
    assert losses(rig) == (4, [("log truncated", 10, 11, None)])
    place(rig, 2)
    assert losses(rig) == (4, [("removed", 2, 5, None)])
    assert "Start the consumer" in problems(take_snapshot(rig.settings))[-1].fix

    recorded = add_incident(rig.sql, "removed", 2, 5, consumer=rig.name, topic=rig.topic)
    assert losses(rig) == (4, [("removed", 2, 5, recorded)])


def test_unhandled_types_are_information_and_forgetting_a_consumer_keeps_only_its_positions(rig):
    subscribe(rig, "wanted")
    ours = {"consumer": rig.name, "topic": rig.topic}
    for partition, type, events in ((0, "new\x1b[2J", 1000), (1, "new\x1b[2J", 234), (0, "(other)", 5)):
        add_unhandled_type(rig.sql, type, events, partition=partition, **ours)
    ended = outbox_command(rig.settings, "status")
    lines = [line.split()[:4] for line in ended.stdout.splitlines()]
    assert (ended.returncode, ["new\\x1b[2J", rig.name, rig.topic, "1,234"] in lines) == (0, True)
    assert [it.kind for it in problems(take_snapshot(rig.settings))] == ["no consumer"]

    set_position(rig, 0)
    add_incident(rig.sql, "removed", 0, 1, **ours)
    add_incident(rig.sql, "removed", 0, 1, consumer="another")
    assert outbox_command(rig.settings, "status", "--forget", rig.name).returncode == 0
    assert [rig.count(table) for table in ("unhandled_types", "incidents", "positions")] == [0, 1, 1]
    assert consumer_snapshot(rig) is None
