"""What goes wrong. Each fault is over when its function returns, though the services may still be recovering."""

import time
from collections import Counter

from outbox.consumers import dead_letters
from tests.chaos.world import CONSUMERS, GROUP, LEASE_SECONDS, SESSION_SECONDS, TOPICS
from tests.support.waiting import wait_until

LATEST_EFFECTS = """
SELECT topic, kafka_partition, max(kafka_offset) FROM effects WHERE n > %s AND pid = %s GROUP BY 1, 2"""


def kill_relay(world, chance):
    name = wait_until(world.active_relay)
    world.processes[name].end()
    world.start(name)


def freeze_relay(world, chance):
    _freeze(world.processes[wait_until(world.active_relay)], LEASE_SECONDS + chance.uniform(0.5, 2))


def terminate_relay(world, chance):
    _terminate(world, wait_until(world.active_relay))


def kill_consumer_before_offset_commit(world, chance):
    """Kill consumers at work, until one has left an effect that its committed offsets do not cover."""

    def caught():
        since = world.last_effect()
        name = _busy_consumer(world, chance)
        victim = world.processes[name]
        victim.end()
        committed = {topic: world.topics.committed(GROUP, topic) for topic in TOPICS}
        effects = world.sql(LATEST_EFFECTS, since, victim.pid)
        world.start(name)
        return any(offset >= (committed[topic][number] or 0) for topic, number, offset in effects)

    wait_until(caught, 120)


def freeze_consumer(world, chance):
    _freeze(world.processes[_busy_consumer(world, chance)], SESSION_SECONDS + chance.uniform(0.5, 4))


def terminate_consumer(world, chance):
    _terminate(world, _busy_consumer(world, chance))


def restart_kafka(world, chance):
    world.kafka.stop(kill=chance.random() < 0.5)
    world.kafka.start()


def restart_postgresql(world, chance):
    world.postgres.stop(kill=chance.random() < 0.5)
    time.sleep(chance.uniform(0, 2))
    world.postgres.start()


def cut_kafka_network(world, chance):
    _cut(world.kafka_proxy, chance)


def cut_database_network(world, chance):
    _cut(world.database_proxy, chance)


def dependency_outage(world, chance):
    flag = world.folder / "outage"
    flag.touch()
    time.sleep(chance.uniform(0.5, 3))
    flag.unlink()


def mend(world):
    """What an operator does, under traffic: release a fix, replay what it mends, and discard the hopeless."""
    (world.folder / f"mended-{world.release}").touch()
    world.release += 1
    dead_letters.discard(error="PermanentError")
    return replay()


def replay():
    """Replay every dead letter, and count them by their error."""
    errors = Counter()

    def count(letter):
        errors[f"replayed after {letter.error_class}"] += 1
        return True

    dead_letters.replay(all=True, validate=count)
    return errors


def _busy_consumer(world, chance):
    since, names = world.last_effect(), {world.processes[name].pid: name for name in CONSUMERS}
    query = "SELECT DISTINCT pid FROM effects WHERE n > %s AND pid = ANY (%s) ORDER BY 1"
    return names[chance.choice(wait_until(lambda: world.sql(query, since, list(names)), what="a busy consumer"))[0]]


def _freeze(process, seconds):
    process.freeze()
    time.sleep(seconds)
    process.thaw()


def _terminate(world, name):
    process = world.processes[name]
    process.terminate()
    assert process.wait(60) == 0, f"{name} did not stop cleanly:\n{process.log[-4000:]}"
    world.start(name)


def _cut(proxy, chance):
    """Silence, a reset, or silence that ends in a reset, which loses answers to requests that did arrive."""
    for step in chance.choice([[proxy.stall], [proxy.cut], [proxy.stall, proxy.cut]]):
        step()
        time.sleep(chance.uniform(0.3, 4))
    proxy.mend()


CRASHES = [
    kill_relay,
    freeze_relay,
    kill_consumer_before_offset_commit,
    freeze_consumer,
    restart_kafka,
    restart_postgresql,
]
ALL = [*CRASHES, terminate_relay, terminate_consumer, cut_kafka_network, cut_database_network, dependency_outage]
