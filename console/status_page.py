"""The snapshot as `outbox status` prints it."""

from collections.abc import Iterable, Sequence

from outbox.console.terminal import plain, print_table
from outbox.monitoring.notices import notices
from outbox.monitoring.problems import holding_back, problems
from outbox.monitoring.snapshot import NOT_ASKED, ConsumerState, HandlerState, Snapshot, TopicState
from outbox.timing import duration

MOST_LISTED = 20  # of the notes and of the unhandled types. The JSON has them all.


def show(snapshot: Snapshot) -> None:
    found = problems(snapshot)
    for problem in found:
        print(f"! {plain(problem.text)} {plain(problem.fix)}")
    if not found:
        print("Nothing needs attention.")
    for notice in notices(snapshot):
        print(f"* {plain(notice.text)} {plain(notice.fix)}")
    _section(("TOPIC", "BACKLOG", "OLDEST UNSENT", "HELD", "DEAD"), map(_topic, snapshot.topics))
    _section(
        ("CONSUMER", "STATE", "PROCESSES", "LAG", "OLDEST WAITING", "RETRYING", "WAITING", "HELD KEYS", "DEAD"),
        map(_consumer, snapshot.consumers),
    )
    _section(
        ("HANDLER", "CONSUMER", "STATE", "CALLS/MIN", "FAILURES/MIN", "RETRYING", "RUNNING", "MEAN", "LONGEST"),
        (_handler(handler, consumer) for consumer in snapshot.consumers for handler in consumer.handlers),
    )
    _section(
        ("PROCESS", "SERVICE", "STATE", "LAST ALIVE"),
        (
            (it.name, snapshot.name_of(it.consumer or "(relay)"), it.state, f"{duration(it.silent_seconds)} ago")
            for it in snapshot.processes
        ),
    )
    _section(
        ("SCHEDULE", "LAST RUN", "OUTCOME", "NEXT RUN", ""),
        ((it.name, it.last_run, it.outcome, it.next_run, "OVERDUE" * it.overdue) for it in snapshot.schedules),
    )
    unhandled = [
        (it.type, consumer.present_name, it.topic, it.events, it.last_seen_at)
        for consumer in snapshot.consumers
        for it in consumer.unhandled_types
    ]
    unhandled.sort(key=lambda row: row[-1], reverse=True)
    _section(("TYPE WITH NO HANDLER", "CONSUMER", "TOPIC", "PASSED OVER", "LAST SEEN"), unhandled[:MOST_LISTED])
    _print_omitted(len(unhandled), "types")
    if snapshot.notes:
        print()
    for it in snapshot.notes[:MOST_LISTED]:
        print(f"Note {it.id}, {plain(it.happened_at)}: {plain(it.text)}")
    _print_omitted(len(snapshot.notes), "notes")
    remarks = [f"The lags are unknown: {NOT_ASKED}."] * any(it.lag_error == NOT_ASKED for it in snapshot.consumers)
    if snapshot.old_transaction and all(problem.kind != "old transaction" for problem in found):
        remarks.append(holding_back(snapshot.old_transaction))
    if remarks:
        print("", *map(plain, remarks), sep="\n")


def _print_omitted(total: int, what: str) -> None:
    if total > MOST_LISTED:
        print(f"These are the latest {MOST_LISTED} of {total:,} {what}. --json lists them all.")


def _section(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    if lines := [[f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in rows]:
        print()
        print_table(heads, lines)


def _topic(it: TopicState) -> Sequence[object]:
    backlog = f"{'~' * it.backlog_is_estimate}{it.backlog:,}"
    return it.name, backlog, _age(it.oldest_unsent_seconds), it.held, it.dead_letters


def _consumer(it: ConsumerState) -> Sequence[object]:
    lag, age = "?" if it.lag is None else it.lag, _age(it.oldest_waiting_seconds)
    name = it.name if it.present_name == it.name else f"{it.present_name} (was {it.name})"
    return name, it.state, it.processes, lag, age, it.retrying, it.waiting, it.held_keys, it.dead_letters


def _handler(it: HandlerState, consumer: ConsumerState) -> Sequence[object]:
    times = _age(it.mean_seconds), _age(it.longest_seconds)
    return it.name, consumer.present_name, it.state, it.calls, it.failures, it.retrying, it.running, *times


def _age(seconds: float) -> str | None:
    return duration(seconds) if seconds else None
