"""Compare what the writers committed with what Kafka has and what the handlers did."""

import math
from collections import Counter, defaultdict
from itertools import takewhile

from tests.chaos.rewinds import event_ids
from tests.chaos.system import COMPACTED, FIRST_TYPE, TOPICS

TRUTH = "SELECT event_id::text, key, behaviour, type FROM truth WHERE topic = %s ORDER BY version, place"
EFFECTS = "SELECT event_id::text, kafka_partition FROM effects WHERE topic = %s ORDER BY n"
CALLS = "SELECT event_id::text, last_called_at FROM effects WHERE topic = %s AND idempotency_key IS NOT NULL"
PARKED = "SELECT event_id, state FROM outbox.parked WHERE topic = %s"
SET_ASIDE = """
SELECT event_id, state = 'dead' AND NOT holds FROM outbox.parked WHERE topic = %s AND error_class = 'LostTransaction'"""
PROCESSED = "SELECT event_id FROM outbox.processed_events WHERE event_id = ANY (%s)"
SENT = """
SELECT id::text, kafka_partition, kafka_offset, recorded_at FROM outbox.events, outbox.sent_as(id)
WHERE id = ANY (%s::uuid[])"""
REPORTED = "SELECT kafka_partition FROM outbox.incidents WHERE topic = %s AND kind = %s AND happened_at > %s"
OVERTAKEN = """
SELECT kafka_partition, subject, sum(overtaken_keys) FROM outbox.incidents
WHERE topic = %s AND kind = 'type read back' GROUP BY 1, 2"""


def check(system):
    """Return the figures, and how often each promise was broken."""
    figures, broken = Counter(), Counter()
    for name in TOPICS:
        topic = TopicCheck(system, name, figures, broken)
        topic.check_kafka()
        if name == COMPACTED:
            topic.check_last_values()
        topic.check_effects()
        topic.check_order()
        topic.check_dead_letters()
        topic.check_lost_transactions()
    return figures, +broken


class TopicCheck:
    """Each method adds to `figures` and `broken`."""

    def __init__(self, system, topic, figures, broken):
        self.system, self.topic, self.figures, self.broken = system, topic, figures, broken
        truth = system.sql(TRUTH, topic)
        self.key_of = {event: key for event, key, _, _ in truth}  # in commit order
        self.poison = {event for event, _, behaviour, _ in truth if behaviour in ("bug", "permanent")}
        self.new_type_of = {event: kind for event, _, _, kind in truth if kind != FIRST_TYPE}
        self.committed = self._by_key(self.key_of)

        self.last_log = last_log = event_ids(system.topics.read(topic))
        earlier_logs = [event for loss in system.losses.of_kafka for event in loss.deleted.get(topic, ())]
        self.in_kafka, self.arrivals = set(last_log), earlier_logs + last_log
        effects = system.sql_on_effects(EFFECTS, topic)
        self.effects, self.applied = [event for event, _ in effects], dict(effects)
        self.parked = dict(system.sql(PARKED, topic))

        # An orphan was committed, and then the database lost its transaction. One that was rolled back is no orphan.
        at_risk = {event: loss for loss in system.losses.of_database for event in loss.events}
        strangers = {*self.arrivals, *self.applied, *self.parked} - self.key_of.keys()
        self.orphans = {event: at_risk[event] for event in strangers & at_risk.keys()}
        self.destroyed, self.reported = self._destroyed_in_kafka()

    def check_kafka(self):
        arrived = set(self.arrivals)
        self.broken["missing from Kafka"] += len(self.key_of.keys() - arrived - self.destroyed)
        self.broken["invented in Kafka"] += len(arrived - self.key_of.keys() - self.orphans.keys())
        self.broken["out of order in Kafka"] += self._misordered(self.arrivals)
        for loss in self.system.losses.of_kafka:
            partitions = {number for topic, number in loss.known_below if topic == self.topic}
            self.broken["partitions with a loss and no incident"] += len(partitions - self._incidents_of(loss))
        self.figures.update(committed=len(self.key_of), duplicates=len(self.arrivals) - len(arrived))

    def check_last_values(self):
        """Compaction keeps a key's last message, so that must be its last event, whenever the writers had stopped.

        A relay that sends events again therefore sends all the key's later ones too, before any new one or the end.
        """
        place = {event: n for n, event in enumerate(self.key_of)}
        for events in self._by_key(self.last_log).values():
            last = newest = -1
            for arrived in [*map(place.get, events), math.inf]:
                self.broken["stale as a compacted key's last message"] += last < newest < arrived
                last, newest = arrived, max(newest, arrived)

    def check_effects(self):
        applied, committed = self.applied.keys(), self.key_of.keys()
        unhandled = committed - applied - self.parked.keys()
        self.broken["applied twice"] += len(self.effects) - len(applied)
        self.broken["applied and never committed"] += len(applied - committed - self.orphans.keys())
        self.broken["applied and still parked"] += len(applied & self.parked.keys() - self.orphans.keys())
        self.broken["lost"] += len(unhandled - self.reported)
        self.figures["applied"] += len(applied & committed)
        self.figures["lost by Kafka unread, and reported"] += len(unhandled & self.reported)

    def check_order(self):
        """Only an event of a new type may come late, and then its partition's incident must count its key."""
        place, overtaken = {event: n for n, event in enumerate(self.key_of)}, defaultdict(set)
        for key, events in self._by_key(self.applied).items():
            furthest = -1
            for event in events:
                if event in self.new_type_of and place[event] < furthest:
                    overtaken[self.applied[event], self.new_type_of[event]].add(key)
                elif place[event] < furthest:
                    self.broken["applied out of order"] += 1
                furthest = max(furthest, place[event])
        counted = Counter({(number, kind): keys for number, kind, keys in self.system.sql(OVERTAKEN, self.topic)})
        found = Counter({where: len(keys) for where, keys in overtaken.items()})
        self.broken["keys overtaken and not counted"] += int((found - counted).total())
        self.figures["keys overtaken in a deploy"] += found.total()
        self.figures["keys that incidents call overtaken"] += int(counted.total())

    def check_dead_letters(self):
        states = {event: state for event, state in self.parked.items() if event in self.key_of}
        self.broken["parked and never committed"] += len(self.parked.keys() - states.keys() - self.orphans.keys())
        self.broken["dead and not poison"] += sum(
            state in ("dead", "discarded") for event, state in states.items() if event not in self.poison
        )
        for events in self.committed.values():
            ahead = list(takewhile(lambda event: states.get(event) != "dead", events))
            waiting = [event for event in ahead if states.get(event) in ("waiting", "retrying")]
            if len(ahead) < len(events):  # an event that was read back may have found a later one dead
                waiting = [event for event in waiting if event not in self.new_type_of]
            self.broken["waiting behind no dead letter"] += len(waiting)
            self.broken["applied past a dead letter"] += sum(event in self.applied for event in events[len(ahead) :])
        self.figures.update(states.values())

    def check_lost_transactions(self):
        """A call that the provider had before the loss cannot be undone. One that was running is marked after it."""
        set_aside, calls = dict(self.system.sql(SET_ASIDE, self.topic)), self.system.sql_on_effects(CALLS, self.topic)
        called = {event for event, at in calls if event in self.orphans and at < self.orphans[event].ended_at}
        marked = {event for (event,) in self.system.sql(PROCESSED, list(called))}
        self.broken["lost transactions applied"] += len(self.orphans.keys() & self.applied.keys() - called)
        self.broken["lost transactions not set aside"] += sum(
            not set_aside.get(event) for event in self.orphans.keys() & self.in_kafka - marked
        )
        self.broken["set aside and not lost"] += len(set_aside.keys() - self.orphans.keys())
        self.figures["lost transactions set aside"] += len(set_aside)
        self.figures["lost transactions called before the loss"] += len(called)

    def _destroyed_in_kafka(self):
        """The events that a fault took from Kafka, and those of them whose partition has an incident for it."""
        destroyed, reported = set(), set()
        gone = self.key_of.keys() - self.in_kafka
        unexplained = gone - (set(self.arrivals) & self.applied.keys())
        sent = self.system.sql(SENT, list(unexplained))
        for loss in self.system.losses.of_kafka:
            with_incident, deleted = self._incidents_of(loss), set(loss.deleted.get(self.topic, ()))
            for event, number, offset, recorded_at in sent:
                is_in_tail = offset >= loss.known_below.get((self.topic, number), math.inf)
                if event in deleted or (is_in_tail and recorded_at < loss.ended_at):
                    destroyed.add(event)
                    if number in with_incident:
                        reported.add(event)
        return destroyed, reported

    def _incidents_of(self, loss):
        return {number for (number,) in self.system.sql(REPORTED, self.topic, loss.incident, loss.began_at)}

    def _by_key(self, events):
        lists = defaultdict(list)
        for event in events:
            if event in self.key_of:
                lists[self.key_of[event]].append(event)
        return lists

    def _misordered(self, seen):
        """How many keys' first sightings differ from commit order."""
        firsts = dict.fromkeys(seen)
        return sum(
            events != [event for event in self.committed[key] if event in firsts]
            for key, events in self._by_key(firsts).items()
        )
