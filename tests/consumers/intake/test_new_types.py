"""A type with no handler costs other events nothing, and is not lost to a deploy."""

from datetime import UTC, datetime, timedelta

import pytest

from outbox import ConfigurationError
from outbox.consumers import Consumer
from outbox.consumers.intake.assignment import MOST_UNHANDLED_TYPES
from outbox.consumers.tuning import Tuning
from tests.consumers.rig import message, write
from tests.support.running import running
from tests.support.waiting import wait_until

INCIDENTS = "SELECT kind, subject, events, overtaken_keys FROM outbox.incidents"
UNHANDLED = "SELECT type, events, first_offset FROM outbox.unhandled_types ORDER BY type"
LATER_PROCESS = """
INSERT INTO outbox.processes (name, consumer, stopped, report, seen_at)
VALUES ('later', %s, false, jsonb_build_object(
    'paused', false, 'handlers', '[]'::jsonb, 'routes', jsonb_build_array(jsonb_build_array(%s::text, 'new*'))
), now() + interval '1 hour')"""


def release(rig, *types):
    consumer = rig.consumer()
    for kind in types:
        consumer.handler(rig.topic, type=kind)(lambda event, session: write(session, event.data))
    return consumer


def has_started(rig):
    wait_until(lambda: rig.count("positions") and rig.count("processes"))


def hears_of_a_later_process(rig, consumer):
    """It stands for one that has started, and has not been given this partition."""
    has_started(rig)
    rig.sql(LATER_PROCESS, rig.name, rig.topic)
    wait_until(lambda: consumer.definition.routes.of_later_processes)


def test_a_type_that_came_just_before_its_handler_is_read_back_once_and_overtaken_keys_are_counted(rig):
    with running(release(rig, "placed")):
        has_started(rig)
        rig.send("a1", "b1", type="refunded")
        rig.send("a2", "c1", type="placed")
        rig.send("d1", type="ignored")
        rig.wait_for_offset(5)
    assert rig.sql(UNHANDLED) == [("ignored", 1, 4), ("refunded", 2, 0)]
    rig.send("b2", type="placed")
    with running(release(rig, "placed", "refunded")) as new:
        rig.wait_for_offset(6)
    assert (sorted(rig.effects()), rig.effects("b")) == (["a1", "a2", "b1", "b2", "c1"], ["b1", "b2"])
    assert (new.counts.processed, new.counts.duplicates) == (3, 0)
    assert (rig.sql(INCIDENTS), rig.sql(UNHANDLED)) == ([("type read back", "refunded", 2, 1)], [("ignored", 1, 4)])


def test_a_key_is_counted_as_overtaken_even_if_a_slow_event_had_kept_the_position_below_it(rig):
    with running(release(rig, "placed")):
        has_started(rig)
        rig.send("slow1", type="placed")
        rig.send("a1", type="refunded")
        rig.send("a2", type="placed")
        rig.wait_for_offset(3)
    rig.sql("UPDATE outbox.positions SET next_offset = 0")  # as if slow1 had still been running
    with running(release(rig, "placed", "refunded")):
        wait_until(lambda: not rig.count("unhandled_types") and len(rig.effects()) == 3)
    assert rig.effects("a") == ["a2", "a1"]
    assert ("type read back", "refunded", 1, 1) in rig.sql(INCIDENTS)


@pytest.mark.parametrize("since", ["before the consumer began", "for over a day"])
def test_a_handler_for_a_type_that_was_long_ignored_starts_from_now_and_says_what_it_missed(rig, since):
    first_at = datetime.now(UTC) - timedelta(hours=1 if since.startswith("before") else 25)
    rig.send("a1", "a2", type="viewed", time=first_at.isoformat())
    with running(release(rig, "placed")):
        rig.wait_for_offset(2)
    if since == "for over a day":
        rig.sql("UPDATE outbox.positions SET began_at = now() - interval '1 year'")
    rig.send("a3", type="viewed")
    with running(release(rig, "placed", "viewed")):
        rig.wait_for_offset(3)
    assert (rig.effects(), rig.sql(INCIDENTS), rig.sql(UNHANDLED)) == (["a3"], [("type missed", "viewed", 2, 0)], [])

    rig.move_offset(0)
    with running(release(rig, "placed", "viewed")):
        assert rig.wait_for_effects(3) == ["a3", "a1", "a2"]
    assert rig.incidents() == [("group moved back", 0, 2)]


def test_an_old_process_holds_only_the_key_for_a_newer_one_which_then_keeps_its_order(rig):
    with running(release(rig, "placed")) as old:
        hears_of_a_later_process(rig, old)
        rig.send("a1", type="new")
        rig.send("a2", "b1", type="placed")
        rig.wait_for_offset(3)
        wait_until(lambda: rig.sql("SELECT 1 FROM outbox.parked WHERE next_attempt_at IS NOT NULL"))
        assert (rig.effects(), rig.letters()) == (["b1"], [])
    with running(release(rig, "placed", "new")):
        assert rig.wait_for_effects(3) == ["b1", "a1", "a2"]
    assert rig.incidents() == []


def test_the_wait_for_a_newer_process_ends_and_the_event_is_still_read_back(rig):
    with running(release(rig, "placed"), tuning=Tuning(awaiting_seconds=0.5)) as old:
        hears_of_a_later_process(rig, old)
        rig.send("a1", type="new")
        rig.send("a2", type="placed")
        assert rig.wait_for_effects(1) == ["a2"]
    assert (rig.sql(UNHANDLED), rig.count("parked")) == ([("new", 1, 0)], 0)
    with running(release(rig, "placed", "new")):
        assert rig.wait_for_effects(2) == ["a2", "a1"]


def test_a_process_learns_the_types_of_one_that_started_later_and_not_the_reverse(rig):
    with running(release(rig, "placed")) as old:
        has_started(rig)
        with running(release(rig, "refunded")) as new:
            wait_until(lambda: old.definition.routes.of_later_processes == [(rig.topic, "refunded")])
            assert new.definition.routes.of_later_processes == []
        wait_until(lambda: not old.definition.routes.of_later_processes)


def test_types_made_from_data_fill_no_table_and_hide_no_new_type(rig):
    with running(release(rig, "placed")):
        has_started(rig)
        rig.send_raw(*(message("x", type=f"noise-{n}") for n in range(MOST_UNHANDLED_TYPES + 50)))
        rig.send("a1", type="refunded")
        rig.wait_for_offset(MOST_UNHANDLED_TYPES + 51)
    assert rig.count("unhandled_types") == MOST_UNHANDLED_TYPES + 1
    with running(release(rig, "placed", "refunded")):
        assert rig.wait_for_effects(1) == ["a1"]


def test_a_trailing_star_matches_by_prefix(rig):
    for number, kind in enumerate(["order.placed", "order.", "order", "reorder.placed", "orders.paid"]):
        rig.send(f"a{number}", type=kind)
    with running(release(rig, "order.*", "orders.paid")):
        rig.wait_for_offset(5)
    assert rig.effects() == ["a0", "a1", "a4"]


@pytest.mark.parametrize("pattern", ["*.placed", "order.*.v1", "order.**", "a|b", "order.?", "order.#", "order.%"])
def test_any_other_pattern_is_refused(pattern):
    with pytest.raises(ConfigurationError, match=r"the only one is a trailing \*"):
        Consumer("c").handler("t", type=pattern)(lambda event, session: None)


@pytest.mark.parametrize("types", [("a.*", "a.b"), ("a.b", "a.*"), ("a.*", "a.b.*"), ("*", "a"), (None, "a*")])
def test_patterns_that_overlap_are_refused(types):
    consumer = Consumer("c")
    consumer.handler("t", type=types[0])(lambda event, session: None)
    with pytest.raises(ConfigurationError, match="could both match"):
        consumer.handler("t", type=types[1])(lambda event, session: None)


def test_a_type_that_one_partition_has_long_ignored_is_read_back_in_no_partition(rig):
    rig.topic, long_ago = rig.topics.create(2), (datetime.now(UTC) - timedelta(days=20)).isoformat()
    with running(release(rig, "placed")):
        has_started(rig)
        rig.send_raw(message("a1", type="viewed", time=long_ago) | {"partition": 0})
        rig.send_raw(message("b1", type="viewed") | {"partition": 1})
        rig.wait_for_offset(2)
    rig.sql("UPDATE outbox.positions SET began_at = now() - interval '1 year'")
    with running(release(rig, "placed", "viewed")):
        wait_until(lambda: len(rig.incidents()) == 2)
    assert (rig.effects(), rig.incidents()) == ([], [("type missed", 0, 0)] * 2)
