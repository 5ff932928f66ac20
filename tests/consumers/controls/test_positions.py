"""What a seek or a `start` makes of a position, and what stale commits, restores and broken logs make of that."""

from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outbox import OutboxError
from outbox.consumers.controls.moves import Move, Standing
from outbox.consumers.dispatch.controls import Controls
from outbox.consumers.intake.logs import LogState
from outbox.consumers.intake.starting import choose_read_back, choose_start
from outbox.consumers.storage.due import News
from outbox.consumers.storage.positions import DatabaseState, Position, Sample
from outbox.consumers.storage.unhandled import PassedOver
from outbox.kafka.commits import Commit, read_commit

NOW = datetime.now(UTC)
LOG = LogState(0, 30)
OFFSETS = st.integers(0, 30)


def sought(position, target, *, again=False, commit=None):
    move = Move(Standing(position, commit or position.commit(), LOG), target, again)
    move.check("it")
    return move.position(NOW)


def to_be_read(position):
    return {n for n in range(position.next_offset, LOG.end) if not any(n in it for it in position.skipped)}


def kinds(start):
    return [(it.kind, it.first_offset, it.last_offset) for it in start.incidents]


@given(OFFSETS, OFFSETS, st.booleans())
def test_a_commit_from_before_a_seek_does_not_undo_it_whichever_release_made_it(offset, target, is_of_release):
    before = Position(offset, 0)
    stale = Commit(offset) if is_of_release else before.commit()
    start = choose_start(sought(before, target, commit=stale), stale, LOG)
    assert (start.position.next_offset, start.position.group_offset, start.incidents) == (target, 0, [])


def test_a_rewind_with_kafkas_tools_still_works_after_a_skip():
    start = choose_start(sought(Position(5, 0), 20), Commit(10), LOG)
    assert to_be_read(start.position) == set(range(10, 30))


@given(st.lists(OFFSETS, min_size=5, max_size=5).map(sorted), st.booleans())
def test_a_restore_to_before_skips_reads_again_exactly_what_was_not_skipped(offsets, is_row_lost):
    backup, first_from, first_to, second_from, second_to = offsets
    once = sought(Position(first_from, 0), first_to)
    commit = read_commit(sought(once._replace(next_offset=second_from), second_to).commit().for_kafka("t", 0))
    start = choose_start(None if is_row_lost else Position(backup, 0), commit, LOG)
    skipped = {*range(first_from, first_to), *range(second_from, second_to)}
    assert to_be_read(start.position) == set(range(0 if is_row_lost else backup, 30)) - skipped
    assert {it.kind for it in start.incidents} <= {"group ahead"}


def test_a_restore_that_loses_a_seek_backwards_is_a_problem_and_runs_nothing_again():
    backup = Position(20, 0)
    start = choose_start(backup, sought(backup, 5, again=True).commit(), LOG)
    assert (start.position.next_offset, start.position.rerun, kinds(start)) == (20, None, [("seek lost", 5, 19)])
    assert choose_start(start.position, start.position.commit(), LOG).incidents == []


def test_a_database_that_has_lost_its_row_keeps_to_the_start_and_reports_no_gap():
    first = choose_start(None, None, LOG, first_offset=12).position
    start = choose_start(None, first.commit(), LOG, first_offset=25)
    assert (start.position.next_offset, start.incidents) == (12, [])


@pytest.mark.parametrize("fault", ["has_lost_sample", "has_absent_sample"])
def test_a_consumer_never_goes_back_into_a_skip_by_itself(fault):
    position = Position(25, 0, samples=(Sample(3, 0), Sample(24, 0)), skipped=(range(5, 20),))
    start = choose_start(position, None, LOG._replace(intact_through=3, **{fault: True}))
    assert to_be_read(start.position) == set(range(20, 30))


@given(OFFSETS, OFFSETS)
def test_running_again_skips_nothing_and_repeats_nothing_below_its_start(offset, target):
    position = sought(Position(offset, 0), target, again=True)
    assert to_be_read(position) == set(range(min(offset, target), 30))
    assert position.rerun.offsets == range(target, 30)


def test_a_second_rerun_may_not_drop_what_is_left_of_the_first():
    first = sought(Position(20, 0), 0, again=True)._replace(next_offset=5)
    with pytest.raises(OutboxError, match="from offset 5"):
        sought(first, 10, again=True)
    assert sought(first, 5, again=True).rerun.offsets == range(5, 30)


def test_a_seek_keeps_the_guard_against_repeated_calls_that_a_restore_has_called_for():
    position = sought(Position(10, 0), 12, commit=Commit(25, 0))
    assert (position.next_offset, position.group_offset) == (12, 25)


def test_a_type_is_never_read_back_across_a_seek():
    passed_over = [PassedOver("new", 2, 3, 2, NOW - timedelta(minutes=1))]
    database = DatabaseState("", NOW, None, NOW - timedelta(hours=1), None)
    starts = [choose_start(it, None, LOG) for it in (Position(20, 0), sought(Position(5, 0), 20))]
    for start in starts:
        choose_read_back(start, passed_over, lambda it: True, LOG, database)
    assert [(bool(it.read_back), kinds(it)) for it in starts] == [(True, []), (False, [("type missed", 2, 3)])]


def test_a_process_that_may_have_been_taken_for_dead_must_look_at_the_controls_before_it_goes_on():
    controls, news = Controls(["t"]), News(False, [], {}, {}, False)
    controls.learn(news, asked_at=0)
    controls.heartbeat_was_heard(6, now=6)
    assert controls.are_trusted(12)
    controls.heartbeat_was_heard(20, now=20)
    assert not controls.are_trusted(20)
    assert controls.learn(news._replace(seeks={"t": 1}), asked_at=21) == {"t"}
    assert controls.are_trusted(21)
