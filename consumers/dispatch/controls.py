"""What a process knows of its pauses and seeks, and how long it may act on that. No I/O and no locks.

A control waits for every live process to stop, and takes one whose heartbeat has been silent to be gone. Such a process
may only have been frozen or cut off. So it starts nothing more until it has looked at the controls again.
"""

import math
from typing import NamedTuple

from outbox.consumers.storage.due import News
from outbox.monitoring.heartbeat import EVERY, SILENT_AFTER

TRUSTED_SECONDS = SILENT_AFTER - EVERY


class TopicControls(NamedTuple):
    """Whenever this changes, the topic's partitions are loaded again."""

    pauses: frozenset[str] = frozenset()  # their ids
    seeks: int = 0  # changes with each seek


class Controls:
    def __init__(self, topics: list[str]) -> None:
        self.by_topic = dict.fromkeys(topics, TopicControls())  # replaced whole, so that a caller may keep it
        self._pause_ids: set[str] = set()
        self._trusted_until = math.inf  # a dispatcher that is never told of any, as under outbox.testing, is not held

    def learn(self, news: News, asked_at: float) -> set[str]:
        """Returns the topics whose controls have changed."""
        before, self._pause_ids = self.by_topic, set(news.pauses)
        self.by_topic = {
            topic: TopicControls(
                frozenset(pause for pause, paused in news.pauses.items() if paused in ("", topic)),
                news.seeks.get(topic, 0),
            )
            for topic in before
        }
        self._trusted_until = asked_at + TRUSTED_SECONDS
        return {topic for topic in before if before[topic] != self.by_topic[topic]}

    def heartbeat_was_heard(self, sent_at: float, now: float) -> None:
        """While the heartbeat has no gap, no control goes ahead without this process."""
        if self.are_trusted(now):
            self._trusted_until = max(self._trusted_until, sent_at + TRUSTED_SECONDS)

    def are_trusted(self, now: float) -> bool:
        return now < self._trusted_until

    def obeyed(self, busy_topics: set[str]) -> list[str]:
        """The ids of the pauses that cover none of those topics."""
        return sorted(self._pause_ids.difference(*(self.by_topic[topic].pauses for topic in busy_topics)))
