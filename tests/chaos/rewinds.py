"""Faults in which PostgreSQL or Kafka goes back in time, and loses what it had confirmed.

Each waits first for the consumers to be past any earlier fault, so that every loss can be told from the one before.
"""

import os
import shutil
import struct
import subprocess
import time
from pathlib import Path

import psycopg

from outbox.console.sandbox import LocalPostgres
from tests.chaos.losses import DatabaseLoss, KafkaLoss
from tests.chaos.system import CONSUMERS, RELAYS, TOPICS, config_of
from tests.support.topics import last_segment
from tests.support.waiting import wait_until

BATCH = struct.Struct(">8xi9xh")  # of a record batch's header: its length, and its attributes
BATCH_PREFIX = 12  # bytes that the length does not count
TRANSACTIONAL, MARKER = 0x10, 0x20

END_BLOCKERS = """
SELECT pg_terminate_backend(unnest(pg_blocking_pids(pid))) FROM pg_stat_activity
WHERE application_name = 'pg_restore'"""


def restore_dump_under_running_services(system, rng):
    programs, url, dump = system.postgres.bin_dir, system.postgres.url, system.folder / "dump"
    restore = [programs / "pg_restore", "--clean", "--single-transaction", f"--dbname={url}", dump]

    def restored():
        """It would lose deadlocks to live transactions, so those in its way are ended, as an operator would do."""
        with subprocess.Popen(restore) as process:
            wait_until(lambda: process.poll() is not None or _end_blockers(system), 300, what="pg_restore")
        return process.returncode == 0

    system.wait_for_every_partition()
    with system.losses.during(DatabaseLoss()):
        subprocess.run([programs / "pg_dump", "--format=custom", "--compress=0", f"--file={dump}", url], check=True)
        _let_work_happen(system, rng)
        system.wait_for(restored, "pg_restore to succeed")
    dump.unlink()


def restore_base_backup_and_restart(system, rng):
    system.wait_for_every_partition()
    with system.losses.during(DatabaseLoss()):
        with LocalPostgres(replica_of=system.postgres) as copy:
            backup = _stop_with_data(copy)
            (backup / "standby.signal").unlink()  # so that it starts as a primary, on the same timeline
            _let_work_happen(system, rng)
            system.stop(*RELAYS, *CONSUMERS)
            _replace_data(system.postgres, backup)
        system.postgres.start()
    for name in (*RELAYS, *CONSUMERS):
        system.start(name)


def fail_over_to_lagging_replica(system, rng):
    """The replica takes over the primary's address, where it is read-only for a moment before its promotion."""
    system.wait_for_every_partition()
    with system.losses.during(DatabaseLoss()):
        with LocalPostgres(replica_of=system.postgres) as replica:
            time.sleep(rng.uniform(0, 1))
            lagging = _stop_with_data(replica)
            _let_work_happen(system, rng)
            _replace_data(system.postgres, lagging)
        system.postgres.start()
        time.sleep(rng.uniform(0, 1))
        system.postgres.promote()


def lose_log_tails(system, rng):
    """The broker's machine dies, and the end of every partition had not reached its disk."""
    system.wait_for_every_partition()
    ends = {(topic, number): end for topic in TOPICS for number, end in enumerate(system.topics.ends(topic))}
    with system.losses.during(KafkaLoss("log truncated", ends)):
        sizes = {(segment := last_segment(system.kafka, *name)): _size_between_transactions(segment) for name in ends}
        _let_work_happen(system, rng)  # a consumer can report only the loss of something that it has read
        system.kafka.stop(kill=True)
        for segment, size in sizes.items():
            os.truncate(segment, size)
        system.kafka.start()


def recreate_topic(system, rng):
    topic = rng.choice(TOPICS)
    system.wait_for_every_partition()
    messages = system.topics.read(topic)
    ends = {(topic, message.partition()): message.offset() + 1 for message in messages}
    with system.losses.during(KafkaLoss("topic recreated", ends, {topic: event_ids(messages)})):
        system.topics.recreate(topic, system.partitions, config_of(topic))


def event_ids(messages):
    """In the order in which the broker got them."""
    return [dict(message.headers())["ce_id"].decode() for message in sorted(messages, key=lambda it: it.timestamp())]


def _size_between_transactions(segment):
    """A log that lost only the marker of a transaction would hide all later messages, until an operator aborted it."""
    content, start, size = segment.read_bytes(), 0, 0
    while start + BATCH.size <= len(content):
        length, attributes = BATCH.unpack_from(content, start)
        start += BATCH_PREFIX + length
        if start <= len(content) and attributes & (TRANSACTIONAL | MARKER) != TRANSACTIONAL:
            size = start
    return size


def _let_work_happen(system, rng):
    """So that every partition has events and effects to lose."""
    system.wait_for_every_partition()
    time.sleep(rng.uniform(0, 1))


def _end_blockers(system):
    system.sql(END_BLOCKERS)
    time.sleep(0.1)


def _stop_with_data(server, *, kill=False):
    """Returns the folder of its data."""
    with psycopg.connect(server.url) as connection:
        (folder,) = connection.execute("SHOW data_directory").fetchone()
    server.stop(kill=kill)
    return Path(folder)


def _replace_data(server, other):
    data = _stop_with_data(server, kill=True)
    shutil.rmtree(data)
    other.rename(data)
