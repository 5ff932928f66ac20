"""A second record with the same topic and dedup_key creates nothing, and returns the first id."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest

import outbox
from outbox import Message
from tests.support.waiting import wait_until

WAITING = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'transactionid' AND datname = current_database()"


def test_a_repeat_returns_the_first_id_and_the_scope_is_the_topic(ledger):
    first = ledger.record("t", "k", b"first", dedup_key=7)
    assert ledger.record("t", "other", b"second", dedup_key="7") == first
    assert len({first, ledger.record("u", "k", dedup_key=7), ledger.record("t", "k", dedup_key="x" * 100_000)}) == 3
    assert (ledger.count("events"), ledger.count("pending"), ledger.count("events", "payload = 'second'")) == (3, 3, 0)


def test_a_batch_may_repeat_keys_and_keeps_its_order(ledger):
    known = ledger.record("t", "k", dedup_key="known")
    with ledger.connect() as connection:
        keys = ["z", None, "known", "a", "z", None]
        ids = list(map(str, outbox.record_many(connection, [Message("t", 1, dedup_key=key) for key in keys])))
    assert (ids[2], ids[4]) == (known, ids[0])
    queued = [event_id for (event_id,) in ledger.sql("SELECT event_id::text FROM outbox.pending ORDER BY stamp")]
    assert queued == [known, ids[0], ids[1], ids[3], ids[5]]


@pytest.mark.parametrize("ending", ["commit", "rollback", "killed"])
def test_a_concurrent_repeat_waits_for_the_first_to_end(ledger, ending):
    with ThreadPoolExecutor(1) as pool, closing(ledger.connect()) as connection:
        first = str(outbox.record(connection, "t", 1, dedup_key="once"))
        second = pool.submit(ledger.record, "t", "k", dedup_key="once")
        wait_until(lambda: ledger.sql(WAITING))
        getattr(connection, "close" if ending == "killed" else ending)()
        assert (second.result() == first) == (ending == "commit")
    assert ledger.sql("SELECT event_id::text FROM outbox.pending") == [(second.result(),)]


def test_eight_writers_with_the_same_keys_in_any_order_agree_and_do_not_deadlock(ledger):
    together = threading.Barrier(8)

    def submit(writer):
        keys = sorted(range(200), reverse=bool(writer % 2))
        with ledger.connect() as connection:
            together.wait(30)
            ids = outbox.record_many(connection, [Message("t", 1, dedup_key=key) for key in keys])
        return dict(zip(keys, ids, strict=True))

    with ThreadPoolExecutor(8) as pool:
        first, *others = pool.map(submit, range(8))
    assert others == [first] * 7
    assert ledger.count("pending") == 200


def test_the_window_is_seven_days_from_the_due_time_and_a_repeat_does_not_extend_it(ledger):
    def age(days):
        ledger.sql("UPDATE outbox.dedup_keys SET expires_at = expires_at - %(by)s", {"by": timedelta(days=days)})

    first = ledger.record("t", "k", dedup_key=1, delay=timedelta(days=30))
    age(36.9)
    assert ledger.record("t", "k", dedup_key=1) == first
    age(0.2)
    second = ledger.record("t", "k", dedup_key=1)
    assert first != second == ledger.record("t", "k", dedup_key=1)


@pytest.mark.parametrize("dedup_key", ["", b"", 1.5, True, ("a", 1)])
def test_a_key_that_could_merge_different_submissions_is_refused(ledger, dedup_key):
    with pytest.raises(outbox.InvalidEventError, match="dedup_key"):
        ledger.record("t", "k", dedup_key=dedup_key)
