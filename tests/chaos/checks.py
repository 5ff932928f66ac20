"""Compare what the writers committed with what Kafka has and what the handlers did."""

from collections import Counter, defaultdict
from itertools import takewhile

from tests.chaos.system import TOPICS

TRUTH = "SELECT event_id::text, key, behaviour FROM truth WHERE topic = %s ORDER BY version, place"
EFFECTS = "SELECT event_id::text FROM effects WHERE topic = %s ORDER BY n"
PARKED = "SELECT event_id, state FROM outbox.parked WHERE topic = %s"


def check(system):
    """Return the figures, and how often each promise was broken."""
    figures, broken = Counter(), Counter()
    for topic in TOPICS:
        truth = system.sql(TRUTH, topic)
        key_of = {event: key for event, key, _ in truth}
        committed = _by_key(key_of, key_of)

        arrivals = [dict(message.headers())["ce_id"].decode() for message in system.topics.read(topic)]
        broken["missing from Kafka"] += len(key_of.keys() - arrivals)
        broken["invented in Kafka"] += len(set(arrivals) - key_of.keys())
        broken["out of order in Kafka"] += _misordered(arrivals, key_of, committed)

        effects = [event for (event,) in system.sql(EFFECTS, topic)]
        applied, parked = set(effects), dict(system.sql(PARKED, topic))
        broken["applied twice"] += len(effects) - len(applied)
        broken["applied and never committed"] += len(applied - key_of.keys())
        broken["applied out of order"] += _misordered(effects, key_of, committed)
        broken["applied and still parked"] += len(applied & parked.keys())
        broken["lost"] += len(key_of.keys() - applied - parked.keys())
        broken["dead and not poison"] += sum(
            parked.get(event) in ("dead", "discarded") and behaviour not in ("bug", "permanent")
            for event, _, behaviour in truth
        )
        for events in committed.values():
            states = ["applied" if event in applied else parked.get(event) for event in events]
            ahead = list(takewhile(lambda state: state != "dead", states))
            broken["waiting behind no dead letter"] += ahead.count("waiting") + ahead.count("retrying")
            broken["applied past a dead letter"] += states[len(ahead) :].count("applied")

        figures.update(committed=len(truth), applied=len(applied), duplicates=len(arrivals) - len(set(arrivals)))
        figures.update(parked.values())
    return figures, +broken


def _by_key(events, key_of):
    lists = defaultdict(list)
    for event in events:
        if event in key_of:
            lists[key_of[event]].append(event)
    return lists


def _misordered(seen, key_of, committed):
    """How many keys' first sightings differ from commit order."""
    firsts = dict.fromkeys(seen)
    return sum(
        events != [event for event in committed[key] if event in firsts]
        for key, events in _by_key(firsts, key_of).items()
    )
