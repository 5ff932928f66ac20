"""What in the snapshot is no problem, and yet must be known by whoever reads the figures."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from outbox.monitoring.incidents import counted
from outbox.monitoring.snapshot import ConsumerState, Snapshot
from outbox.monitoring.steering import Pause
from outbox.timing import duration


class Notice(NamedTuple):
    kind: str
    subject: str
    topic: str | None
    text: str
    fix: str = ""


def notices(snapshot: Snapshot) -> list[Notice]:
    found = [notice for consumer in snapshot.consumers for notice in _of_consumer(consumer, snapshot)]
    if not snapshot.expects_relay:
        fix = "Start `outbox relay`, unless this database is only for consumers."
        found.append(Notice("no relay yet", "relay", None, "No relay has run here.", fix))
    return found


def _of_consumer(it: ConsumerState, snapshot: Snapshot) -> Iterator[Notice]:
    for pause in it.pauses:
        if not pause.is_for_seek and pause.state != "ignored":
            yield _of_pause(it, pause, _age(pause.paused_at, snapshot))
    for seek in it.seeks:
        text = f"Consumer {it.present_name} was moved in {seek.topic} by a seek, {_age(seek.sought_at, snapshot)} ago."
        if seek.to_run_again:
            text += f" It has {counted(seek.to_run_again, 'message')} left to run again."
        yield Notice("seek", it.name, seek.topic, text, "See `outbox consumer log`.")


def _age(at: datetime, snapshot: Snapshot) -> str:
    return duration(max(round((snapshot.at - at).total_seconds()), 1))


def _of_pause(it: ConsumerState, pause: Pause, age: str) -> Notice:
    what = f"Topic {pause.topic} of consumer" if pause.topic else "Consumer"
    text = f"{what} {it.present_name} was paused {age} ago by {pause.who}"
    text += f": {pause.reason.rstrip('.')}." if pause.reason else "."
    if pause.state == "pausing":
        text += " Calls that had begun may still be running."
    if waiting := sum(lag for topic, lag in it.lag_by_topic.items() if pause.covers(it.name, topic)):
        text += f" Kafka has {counted(waiting, 'message')} for it."
    command = f"outbox consumer resume {it.present_name}" + (f" --topic {pause.topic}" if pause.topic else "")
    return Notice("pause", it.name, pause.topic, text, f"End it with `{command}`.")
