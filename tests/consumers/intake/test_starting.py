"""Where reading starts, for any position, group offset and log, and how the samples are thinned."""

from hypothesis import given, settings
from hypothesis import strategies as st

from outbox.consumers.intake.logs import LogState, with_sample
from outbox.consumers.intake.starting import choose_start
from outbox.consumers.storage.positions import Position, Sample
from outbox.incidents import IncidentKind
from outbox.kafka.commits import Commit, commit_of, read_commit

OFFSETS = st.integers(0, 30)
COMMITS = st.none() | st.builds(Commit, OFFSETS, st.none() | st.just(0))


def reported(start, *kinds):
    return {n for it in start.incidents if it.kind in kinds for n in range(it.first_offset, it.last_offset + 1)}


@settings(max_examples=500)
@given(st.lists(OFFSETS, min_size=3, max_size=3).map(sorted), OFFSETS, COMMITS)
def test_on_an_intact_log_nothing_unread_is_skipped_unless_it_is_gone_and_reported(offsets, log_start, commit):
    first, position, end = offsets
    log = LogState(min(log_start, end), end)
    start = choose_start(Position(position, first), commit, log)
    offset = start.position.next_offset
    assert log.start <= offset <= log.end
    assert set(range(position, offset)) == reported(start, IncidentKind.REMOVED) == set(range(position, log.start))
    assert (offset < position) == start.is_moved_back
    assert not start.is_moved_back or (commit.first_offset is None and offset == max(commit.offset, log.start))


@settings(max_examples=500)
@given(st.lists(OFFSETS, min_size=2, max_size=2).map(sorted), OFFSETS, OFFSETS, st.sets(OFFSETS), COMMITS)
def test_after_a_lost_end_each_new_message_is_read_or_reported(offsets, lost_from, written, sampled, commit):
    first, position = offsets[0], offsets[1] + 1
    lost_from = min(lost_from, position - 1)
    samples = sorted({*(n for n in sampled if first <= n < position), position - 1})
    intact = max((n for n in samples if n < lost_from), default=None)
    log = LogState(0, lost_from + written, has_lost_sample=True, intact_through=intact)
    start = choose_start(Position(position, first, samples=tuple(Sample(n, 0) for n in samples)), commit, log)
    offset = start.position.next_offset
    assert min(first, log.end) <= offset <= log.end
    assert set(range(lost_from, offset)) <= reported(start, IncidentKind.NOT_REREAD)
    assert all(sample.offset < lost_from for sample in start.position.samples)
    assert reported(start, IncidentKind.LOG_TRUNCATED)


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=300), st.floats(0, 1))
def test_few_samples_are_kept_and_one_is_never_far_below_a_loss(steps, share):
    samples, offset = (Sample(0, 0),), 0
    for step in steps:
        samples = with_sample(samples, Sample(offset := offset + step, 0))
    lost = max(1, int(offset * share))
    reread = offset - max(sample.offset for sample in samples if sample.offset <= offset - lost)
    assert (samples[-1].offset, len(samples) <= offset.bit_length() + 1) == (offset, True)
    assert reread <= 4 * (lost + max(steps))


def test_an_offset_that_was_moved_with_its_metadata_kept_is_not_taken_for_ours():
    ours = commit_of("t", 0, 7, 2)
    assert read_commit(ours) == Commit(7, 2)
    ours.offset = 3
    assert read_commit(ours) == Commit(3, None)
