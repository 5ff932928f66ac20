"""Where reading starts, for any position, group offset and log, and how the samples are thinned."""

from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from outbox.consumers.intake.assignment import Assignment
from outbox.consumers.intake.logs import LogState, sample_of, with_sample
from outbox.consumers.intake.starting import Start, choose_start
from outbox.consumers.intake.verifying import Fetched, Verifier
from outbox.consumers.messages.envelope import Envelope
from outbox.consumers.scheduling.partitions import Partition
from outbox.consumers.storage.positions import Position, Sample
from outbox.consumers.tuning import Tuning
from outbox.incidents import IncidentKind
from outbox.kafka.commits import Commit, read_commit

OFFSETS = st.integers(0, 30)
COMMITS = st.none() | st.builds(Commit, OFFSETS, st.none() | st.just(0), generation=st.just(0), skipped=st.just(()))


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
    assert (0 if start.is_moved_back else min(first, log.end)) <= offset <= log.end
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
    ours = Commit(7, 2, 9, 1).for_kafka("t", 0)
    assert read_commit(ours) == Commit(7, 2, 9, 1)
    ours.offset = 3
    assert read_commit(ours) == Commit(3, None)


def test_messages_from_a_new_leader_wait_for_a_check_however_recent_the_last_was():
    def message(offset, epoch, value=b""):
        return Envelope("t", 0, offset, None, 0, {}, value, leader_epoch=epoch)

    def take(*messages):
        for fetched in verifier.accept([Fetched(assignment, list(messages), messages[-1].offset + 1)]):
            assignment.advance(fetched.envelopes[-1], fetched.end)
        return assignment.read_offset

    kafka_has = {0: message(0, 1), 1: message(1, 2, b"written after the loss")}
    inspector = SimpleNamespace(
        fetch=lambda offsets: {name: sample_of(kafka_has[offset]) for name, offset in offsets.items()},
        inspect=lambda samples: {name: LogState(0, 3, has_lost_sample=bool(samples[name])) for name in samples},
        starts=lambda names: {},
    )
    verifier = Verifier("c", inspector, Tuning(clock=lambda: 0))
    assignment = Assignment(Partition("t", 0), "owner", Start(Position(0, 0)), None, str, 0)
    assert take(message(0, 1), message(1, 1), message(2, 2)) == 2
    assert (take(message(2, 2)), assignment.is_broken) == (2, True)
