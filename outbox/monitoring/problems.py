"""What in the snapshot an operator must act on. What is going wrong now comes before what has gone wrong."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from outbox.incidents import IncidentKind
from outbox.monitoring.incidents import Incident, counted
from outbox.monitoring.snapshot import NOT_ASKED, ConsumerState, OldTransaction, ProcessState, Snapshot, TopicState
from outbox.timing import duration

LATE_SECONDS = 30
LONG_WAIT_SECONDS = 60
MOST_NAMED = 5  # topics or partitions, in one problem
OLD_SECONDS, OLD_TRANSACTIONS = 300, 1_000_000


class Problem(NamedTuple):
    kind: str
    subject: str
    text: str
    fix: str
    incident: str | None = None  # the id by which it can be dismissed


def problems(snapshot: Snapshot) -> list[Problem]:
    return [
        *_of_services(snapshot),
        *(problem for topic in snapshot.topics for problem in _of_topic(topic)),
        *(problem for consumer in snapshot.consumers for problem in _of_consumer(consumer)),
        *_of_incidents(snapshot.incidents),
        *_of_fencing(snapshot.processes),
        *(
            Problem(
                "schedule overdue", it.name, f"Schedule {it.name} is overdue.", f"See `outbox schedules {it.name}`."
            )
            for it in snapshot.schedules
            if it.overdue
        ),
        *_of_transaction(snapshot.old_transaction),
    ]


def _of_services(snapshot: Snapshot) -> Iterator[Problem]:
    if snapshot.expects_relay and snapshot.leader is None:
        text = "No relay is active" + ("." if snapshot.has_seen_relay else ", and none has ever run on this database.")
        yield Problem("no relay", "relay", text, "Start `outbox relay`.")
    if snapshot.kafka_error:
        yield Problem("no broker", "Kafka", f"No broker answers: {snapshot.kafka_error}.", "Run `outbox doctor`.")
    for relay in snapshot.processes:
        if relay.fault:
            text = f"Relay {relay.name} cannot publish: {relay.fault}."
            yield Problem("relay fault", relay.name, text, "Run `outbox doctor` where it runs, with its settings.")
    for it in snapshot.consumers:
        if it.lag_error not in (None, NOT_ASKED, snapshot.kafka_error):
            text = f"The lag of {it.present_name} is unknown: {it.lag_error}."
            yield Problem("lag unknown", it.name, text, "Run `outbox doctor`.")


def _of_topic(it: TopicState) -> Iterator[Problem]:
    if it.stuck or it.oldest_unsent_seconds > LATE_SECONDS:
        text = f"Topic {it.name} has an event unsent for {duration(it.oldest_unsent_seconds)}"
        fix = "Run `outbox doctor`." if it.stuck else "See that a relay is active, and that the backlog is shrinking."
        yield Problem("unsent", it.name, f"{text}: {it.stuck}." if it.stuck else f"{text}.", fix)
    if it.dead_letters:
        text = f"Kafka has refused {counted(it.dead_letters, 'event')} of topic {it.name}, and {it.held:,} wait behind."
        yield Problem("dead letters", it.name, text, f"See `outbox dead list --relay --topic {it.name}`.")


def _of_consumer(it: ConsumerState) -> Iterator[Problem]:
    who, letters = f"Consumer {it.present_name}", f"`outbox dead list --consumer {it.present_name}"
    if it.topics and not it.processes:
        fix = f"Start it. If it is retired, run `outbox consumer remove {it.present_name}`."
        parked = f" It has {counted(it.retrying + it.waiting, 'parked event')} to run." * bool(it.retrying + it.waiting)
        yield Problem("no consumer", it.name, f"{who} has no live process.{parked}", fix)
    if any(pause.state == "ignored" for pause in it.pauses):
        text = f"{who} is paused, but a process of an older release ignores that, and goes on handling events."
        yield Problem("pause ignored", it.name, text, "Upgrade that process, or stop it.")
    if it.paused:
        text = f"{who} is at max_parked_bytes, so the partitions that have parked the most are paused."
        yield Problem("paused", it.name, text, f"Clear some of {letters}`.")
    if it.dead_letters:
        text = f"{who} has {counted(it.dead_letters, 'dead letter')}, and {counted(it.held_keys, 'held key')}."
        if it.untried_dead_letters:
            text += f" It set {it.untried_dead_letters:,} aside for a decision, without calling a handler."
        yield Problem("dead letters", it.name, text, f"See {letters}`, and replay or discard them.")
    yield from _of_partition_waits(it)
    if it.lag_seconds and it.lag_seconds > LATE_SECONDS:
        behind = sum(lag for topic, lag in it.lag_by_topic.items() if not it.is_paused_on(topic))
        text = f"{who} is {counted(behind, 'message')} and {duration(it.lag_seconds)} behind."
        yield Problem("lag", it.name, text, "Look for a slow or paused handler, or add processes.")
    yield from _of_handlers(it)


def _of_handlers(it: ConsumerState) -> Iterator[Problem]:
    letters = f"`outbox dead list --consumer {it.present_name}`"
    retries = f"`outbox dead list --consumer {it.present_name} --state retrying`"
    for handler in it.handlers:
        which = f"Handler {handler.name} of {it.present_name}"
        if handler.breaker_open:
            fix = f"Mend what it depends on, and it resumes by itself. See {retries}."
            yield Problem("breaker open", it.name, f"{which} keeps failing, and its breaker is open.", fix)
        elif handler.is_failing:
            text = f"{which} is failing: its last {handler.failed_in_a_row:,} calls have all raised."
            fix = f"See the errors in {retries if handler.retrying else letters}."
            yield Problem("failing handler", it.name, text, fix)
        if handler.is_slow:
            text = f"{which} is slow: a call has taken {duration(handler.longest_seconds)}, over half its timeout."
            yield Problem("slow handler", it.name, text, "Find what it waits for, or raise its timeout.")
    # A restart clears a handler's count of failures, and the next attempt may be an hour away.
    is_explained = any(each.retrying and (each.breaker_open or each.is_failing) for each in it.handlers)
    if it.failed_seconds > LONG_WAIT_SECONDS and not is_explained:
        text = f"Consumer {it.present_name} is retrying {counted(it.failed, 'failed event')}."
        text += f" The oldest has waited {duration(it.failed_seconds)}."
        yield Problem("long retries", it.name, text, f"See the errors in {retries}.")


def _of_partition_waits(consumer: ConsumerState) -> Iterator[Problem]:
    """One for each partition that is awaited, since that is where to look."""
    by_awaited = defaultdict(list)
    for it in consumer.partition_waits:
        if it.seconds > LONG_WAIT_SECONDS:
            by_awaited[it.topic, it.awaited_partition].append(it)
    for (topic, awaited), waits in by_awaited.items():
        numbers = _some([str(number) for number in sorted(it.partition for it in waits)])
        text = (
            f"Consumer {consumer.present_name} has waited {duration(waits[0].seconds)} for partition {awaited} of "
            f"{topic} to reach offset {max(it.awaited_offset for it in waits)}. Added partitions have moved keys from "
            f"there to partition{'s' * (len(waits) > 1)} {numbers}, where reading is paused to keep their order."
        )
        fix = f"It resumes by itself. If partition {awaited} is not catching up, look for a slow or paused handler."
        yield Problem("partition wait", consumer.name, text, fix)


def _of_fencing(processes: list[ProcessState]) -> Iterator[Problem]:
    by_reason = defaultdict(set)
    for relay in processes:
        for topic, reason in relay.unfenced.items():
            by_reason[reason.rstrip(".")].add(topic)
    for reason, topics in sorted(by_reason.items()):
        text = f"A relay that has lost its lease could still write to {_some(sorted(topics))}: {reason}."
        yield Problem("unfenced", "relay", text, 'Grant the ACL or mend that cause, or set fenced_topics = "none".')


def _some(names: list[str]) -> str:
    rest = len(names) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")


def _of_incidents(incidents: list[Incident]) -> Iterator[Problem]:
    """Those that mean missing events come first."""
    milder = (IncidentKind.TYPE_READ_BACK, IncidentKind.LISTENER_FAILED)
    for it in sorted(incidents, key=lambda it: it.kind in milder):
        if it.is_problem:
            yield Problem(it.kind, it.consumer, it.text, it.fix, it.id)


def _of_transaction(it: OldTransaction | None) -> Iterator[Problem]:
    if it and (it.transactions > OLD_TRANSACTIONS if it.seconds is None else it.seconds > OLD_SECONDS):
        yield Problem("old transaction", it.name, holding_back(it), "End it, or the tables will bloat.")


def holding_back(it: OldTransaction) -> str:
    whose = ", ".join(filter(None, (it.role, it.application)))
    age = counted(it.transactions, "transaction") if it.seconds is None else duration(it.seconds)
    return f"{it.kind.capitalize()} {it.name}{whose and f' ({whose})'} has held back vacuum for {age}."
