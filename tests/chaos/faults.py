"""What goes wrong. Each fault is over when its function returns, though the services may still be recovering."""

import time
from collections import Counter
from datetime import UTC, datetime

from outbox.consumers import dead_letters
from tests.chaos import deploys, rewinds
from tests.chaos.system import CONSUMERS, GROUP, LEASE_SECONDS, MOST_PARTITIONS, SESSION_SECONDS, TOPICS
from tests.support.waiting import wait_until

LATEST_EFFECTS = """
SELECT topic, kafka_partition, max(kafka_offset) FROM effects WHERE n > %s AND pid = %s GROUP BY 1, 2"""
SENT_SINCE = """
SELECT 1 FROM outbox.sent_batches WHERE sent_at > %s HAVING max(sent_at) - min(sent_at) > interval '0.5 seconds'"""
SWITCHED = "SELECT 1 FROM outbox.partitionings WHERE partitions = %s"


def kill_relay(system, rng):
    name = wait_until(system.active_relay)
    system.processes[name].end()
    system.start(name)


def freeze_relay(system, rng):
    _freeze(system.processes[wait_until(system.active_relay)], LEASE_SECONDS + rng.uniform(0.5, 2))


def freeze_relay_with_unsent_messages(system, rng):
    """It wakes after its successor has sent later events, with messages that its Kafka client has yet to deliver."""
    relay = system.processes[wait_until(system.active_relay)]
    system.kafka_proxy.stall()
    time.sleep(0.3)
    relay.freeze()
    system.kafka_proxy.cut()
    system.kafka_proxy.mend()
    since = datetime.now(UTC)
    system.wait_for(lambda: system.sql(SENT_SINCE, since), "another relay to send later events")
    relay.thaw()


def terminate_relay(system, rng):
    _terminate(system, wait_until(system.active_relay))


def kill_consumer_before_offset_commit(system, rng):
    """Kill consumers at work, until one has left an effect that its committed offsets do not cover."""

    def caught():
        since = system.last_effect()
        name = _busy_consumer(system, rng)
        process = system.processes[name]
        process.end()
        committed = {topic: system.topics.committed(GROUP, topic) for topic in TOPICS}
        effects = system.sql(LATEST_EFFECTS, since, process.pid)
        system.start(name)
        return any(offset >= (committed[topic][number] or 0) for topic, number, offset in effects)

    wait_until(caught, 120)


def freeze_consumer(system, rng):
    _freeze(system.processes[_busy_consumer(system, rng)], SESSION_SECONDS + rng.uniform(0.5, 4))


def terminate_consumer(system, rng):
    _terminate(system, _busy_consumer(system, rng))


def restart_kafka(system, rng):
    system.kafka.stop(kill=rng.random() < 0.5)
    system.kafka.start()


def restart_postgresql(system, rng):
    system.postgres.stop(kill=rng.random() < 0.5)
    time.sleep(rng.uniform(0, 2))
    system.postgres.start()


def cut_kafka_network(system, rng):
    _cut(system.kafka_proxy, rng)


def cut_database_network(system, rng):
    _cut(system.database_proxy, rng)


def dependency_outage(system, rng):
    flag = system.folder / "outage"
    flag.touch()
    time.sleep(rng.uniform(0.5, 3))
    flag.unlink()


def add_partitions(system, rng):
    """While one old partition is behind. Consumers may still be finding the new ones when the next fault comes."""
    if system.partitions < MOST_PARTITIONS:
        flag = system.folder / f"slow-{rng.randrange(system.partitions)}"
        flag.touch()
        system.partitions += 1
        for topic in TOPICS:
            system.topics.add_partitions(topic, system.partitions)
        system.wait_for(lambda: system.sql(SWITCHED, system.partitions), "the relay to use an added partition")
        time.sleep(rng.uniform(0.5, 1))
        flag.unlink()


def fix_and_replay(system):
    """What an operator does, under traffic: release a fix, replay what it fixes, and discard what can never succeed."""
    (system.folder / f"fixed-{system.release}").touch()
    system.release += 1
    dead_letters.discard(error="PermanentError")
    return replay()


def replay():
    """Replay every dead letter but those of lost transactions, and count them by their error."""
    errors = Counter()

    def count(letter):
        if letter.error_class == "LostTransaction":
            return False
        errors[f"replayed after {letter.error_class}"] += 1
        return True

    dead_letters.replay(all=True, validate=count)
    return errors


def _busy_consumer(system, rng):
    since, names = system.last_effect(), {system.processes[name].pid: name for name in CONSUMERS}
    query = "SELECT DISTINCT pid FROM effects WHERE n > %s AND pid = ANY (%s) ORDER BY 1"
    return names[rng.choice(wait_until(lambda: system.sql(query, since, list(names)), what="a busy consumer"))[0]]


def _freeze(process, seconds):
    process.freeze()
    time.sleep(seconds)
    process.thaw()


def _terminate(system, name):
    system.stop(name)
    system.start(name)


def _cut(proxy, rng):
    """Silence, a reset, or silence that ends in a reset, which loses answers to requests that did arrive."""
    for step in rng.choice([[proxy.stall], [proxy.cut], [proxy.stall, proxy.cut]]):
        step()
        time.sleep(rng.uniform(0.3, 4))
    proxy.mend()


CRASHES = [
    kill_relay,
    freeze_relay_with_unsent_messages,
    kill_consumer_before_offset_commit,
    freeze_consumer,
    restart_kafka,
    restart_postgresql,
]
COMMON = [
    *CRASHES,
    freeze_relay,
    add_partitions,
    terminate_relay,
    terminate_consumer,
    cut_kafka_network,
    cut_database_network,
    dependency_outage,
]
# Each of these takes several times as long as a common fault.
RARE = [
    rewinds.restore_dump_under_running_services,
    rewinds.restore_base_backup_and_restart,
    rewinds.fail_over_to_lagging_replica,
    rewinds.lose_log_tails,
    rewinds.recreate_topic,
    deploys.deploy_last_release_and_back,
    deploys.deploy_new_type,
]
