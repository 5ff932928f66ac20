"""The audit against a consumer's stored position and its incidents."""

from datetime import timedelta

import pytest

from outbox.console.audit import incidents
from outbox.console.audit.run import audit
from tests.console.audit.test_audit import (
    arrive,
    assert_clean,
    backdate,
    delete_records,
    found,
    mark_sent,
    message_of,
    pending,
)
from tests.support.operating import add_incident, age, move_group, set_position, subscribe
from tests.support.running import outbox_command


def incident(rig, kind, first, last):
    return add_incident(rig.sql, kind, first, last, consumer=rig.name, topic=rig.topic)


def removed_by_retention(rig, ledger, types):
    """Events that aged out of Kafka, and a consumer of order.* that was started later, and went on past them."""
    rig.topics.alter(rig.topic, {"retention.ms": "3600000"})
    ids = [ledger.record(rig.topic, "k", type=type) for type in types]
    arrive(ledger, rig.topics, rig.topic, ids)
    backdate(ledger, timedelta(hours=2), ids)
    delete_records(rig.topics, rig.topic, len(ids))
    subscribe(rig, "order.*")
    set_position(rig, len(ids))
    return ids


def test_only_what_lies_below_both_offsets_and_matches_the_pattern_is_passed(settings, rig):
    subscribe(rig, "order.*")
    age(rig.sql, "subscriptions", "since", "1 hour")
    sent = [rig.send("a1", type=type)[0] for type in ("order.placed", "orders", "order.paid", "order.")]
    ids = [each["headers"]["ce_id"] for each in sent]
    set_position(rig, 3)
    assert found(audit(settings), "passed") == [ids[0], ids[2]]
    move_group(rig, 4)
    assert found(audit(settings), "passed") == [ids[0], ids[2]]
    move_group(rig, 1)
    assert found(audit(settings), "passed") == [ids[0]]


def test_a_repair_closes_a_gap_whose_every_offset_it_accounts_for(settings, rig, ledger):
    ids = removed_by_retention(rig, ledger, ["order.placed", "unwanted", "order.paid"])
    incident(rig, "removed", 0, 2)

    report = audit(settings)
    assert (found(report, "removed_unhandled"), len(report.repair.incidents)) == ([ids[0], ids[2]], 1)
    assert (rig.count("incidents"), pending(ledger)) == (1, [])
    assert "Incidents closed: 1 of 1" in outbox_command(settings, "audit", "--repair").stdout
    assert (rig.count("incidents"), pending(ledger)) == (0, [ids[0], ids[2]])
    assert_clean(audit(settings))


@pytest.mark.parametrize("why", ["pruned event", "pruned record", "extended"])
def test_a_gap_stays_open_while_one_of_its_offsets_is_in_doubt(settings, rig, ledger, why):
    ids = removed_by_retention(rig, ledger, ["order.placed"] * 3)
    incident(rig, "removed", 0, 2)
    if why == "pruned event":
        ledger.edit_sent("DELETE FROM sent WHERE event_id = %s", [ids[0]])
        ledger.sql("DELETE FROM {schema}.events WHERE id = %s", [ids[0]])
    elif why == "pruned record":
        rig.sql("UPDATE outbox.consumers SET pruned_up_to = (SELECT min(recorded_at) FROM outbox.events)")
    else:
        rig.sql(
            """CREATE FUNCTION extend() RETURNS trigger LANGUAGE plpgsql AS
               'BEGIN UPDATE outbox.incidents SET last_offset = 3; RETURN NULL; END';
               CREATE TRIGGER extend AFTER INSERT ON outbox.pending EXECUTE FUNCTION extend()"""
        )

    report = audit(settings, repair=True)

    assert pending(ledger) == (ids if why == "extended" else ids[1:])
    assert (report.counts["removed_unhandled"], report.repair.incidents_closed, rig.count("incidents")) == (3, 0, 1)


@pytest.mark.parametrize("kind", incidents.KINDS[1:])
def test_a_lost_tail_is_closed_only_by_a_whole_audit_of_a_topic_with_no_other_producer(settings, rig, ledger, kind):
    subscribe(rig)
    set_position(rig, 0)
    kept, *lost = ids = [ledger.record(rig.topic, "k") for _ in range(3)]
    rig.send_raw(message_of(ledger, kept))
    mark_sent(ledger, {event_id: offset for offset, event_id in enumerate(ids)})
    incident(rig, kind, 0, 1)
    assert "stays open" in audit(settings, since=timedelta(hours=1)).unchecked[0].reason

    assert audit(settings, repair=True).repair.incidents_closed == 1
    assert (rig.count("incidents"), pending(ledger)) == (0, lost)

    incident(rig, kind, 0, 0)
    rig.send_raw(*(message_of(ledger, each) for each in lost))  # published, and not yet marked sent
    assert len(audit(settings).repair.incidents) == 1
    rig.send("foreign1")
    assert audit(settings, repair=True).repair.incidents_closed == 0
