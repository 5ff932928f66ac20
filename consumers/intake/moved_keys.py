"""Keep each key's order when partitions are added to its topic.

That moves keys. A message whose key has moved names the old places of the key: for each, a partition and the offset at
which it ended at the time. The message's own partition waits at it until the group has finished those places.

A message can only wait for messages that were written before it, so in an intact log no wait lasts for ever. Once a log
has lost its end, or has been copied with other offsets, a place can be beyond the log or hold later messages.
"""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from outbox.consumers.intake.assignment import Assignment
from outbox.consumers.intake.group_progress import ProgressReader
from outbox.consumers.messages.envelope import Envelope
from outbox.consumers.storage.positions import Position
from outbox.consumers.tuning import Tuning
from outbox.pacing import Pacer
from outbox.wire import OldPlace

log = logging.getLogger("outbox.consumers")

LOOK_AGAIN_SECONDS = 0.5
LOOKING_SHARE = 0.1  # of the poller's time, so that a Kafka that is slow to answer does not hold up other partitions
MOST_PLACES = 50_000  # that are remembered for a topic. Other producers can put anything in a header


@dataclass
class _Topic:
    loaded_at: float
    finished: set[OldPlace] = field(default_factory=set)
    # For places beyond their logs, where the log first was seen to end. What is left of the old events is below that.
    shortened: dict[OldPlace, int] = field(default_factory=dict)

    def unfinished(self, places: tuple[OldPlace, ...]) -> tuple[OldPlace, ...]:
        return tuple(place for place in places if place not in self.finished)


class MovedKeys:
    def __init__(self, consumer: str, reader: ProgressReader, tuning: Tuning) -> None:
        self._consumer, self._reader, self._tuning = consumer, reader, tuning
        self._topics: dict[str, _Topic] = {}
        self._looking = Pacer(LOOK_AGAIN_SECONDS, share=LOOKING_SHARE, clock=tuning.clock)
        self._glancing = Pacer(LOOK_AGAIN_SECONDS / 2, share=0.5, clock=tuning.clock)
        # A poll can bring many partitions' first such messages. Those that this leaves out wait for the next review.
        self._looking_at_once = Pacer(0, share=0.5, clock=tuning.clock)

    def begin(self, loaded: Collection[Assignment]) -> None:
        """Forget which of their topics' places are finished. A restore or a rewind undoes that, and ends in a load."""
        self._topics |= {it.name[0]: _Topic(self._tuning.clock()) for it in loaded}

    def awaited(self, assignment: Assignment, envelope: Envelope, fetched: list[Envelope]) -> tuple[OldPlace, ...]:
        """Its old places that are not known to be finished. Those of all that was `fetched` are looked up at once."""
        topic = self._topics[assignment.name[0]]
        if topic.finished.issuperset(envelope.moved_from):
            return ()
        if not self._looking_at_once.is_due():
            return topic.unfinished(envelope.moved_from)
        with self._looking_at_once.timing():
            self._look_up(assignment, {place for each in fetched for place in each.moved_from})
        if awaited := topic.unfinished(envelope.moved_from):
            message = "Consumer %r, topic %r: keys have moved, so partition %d waits for %d to reach offset %d."
            log.info(message, self._consumer, *assignment.name, awaited[0].partition, awaited[0].end)
        return awaited

    def review(self, waiting: Collection[Assignment]) -> None:
        """End those of these assignments' waits that are over.

        Asking Kafka about every wait is slow, so it is done seldom. Most waits end because a stored position has moved,
        which one query shows. Kafka is then asked at once, about that topic.
        """
        if self._looking.is_due():
            with self._looking.timing():
                self._review_topics({it.name[0] for it in waiting}, waiting)
        elif self._glancing.is_due():
            with self._glancing.timing():
                self._review_topics(self._topics_that_seem_free(waiting), waiting)

    def _topics_that_seem_free(self, waiting: Collection[Assignment]) -> set[str]:
        stored = self._reader.stored_positions(waiting)
        return {
            it.name[0]
            for it in waiting
            for place in it.awaited
            if (position := stored.get((it.name[0], place.partition))) and position.finished_below >= place.end
        }

    def _review_topics(self, names: set[str], waiting: Collection[Assignment]) -> None:
        for name in names:
            self._review(self._topics[name], [it for it in waiting if it.name[0] == name])

    def _review(self, topic: _Topic, waiting: list[Assignment]) -> None:
        positions = self._look_up(waiting[0], {place for it in waiting for place in it.awaited})
        for it in waiting:
            if (first := it.awaited[0]) not in topic.finished and gives_way(it.name[1], first, positions):
                message = "Consumer %r, topic %r: partition %d stops waiting for %d, whose offsets have been reused."
                log.warning(message, self._consumer, *it.name, first.partition)
                topic.finished.add(first)
            it.awaited = topic.unfinished(it.awaited)

    def _look_up(self, asker: Assignment, places: set[OldPlace]) -> dict[int, Position]:
        """Note which of these places are finished. Returns the topic's stored positions."""
        topic = self._topics[asker.name[0]]
        if len(topic.finished) + len(topic.shortened) > MOST_PLACES:
            topic.finished, topic.shortened = set(), {}
        places = places - topic.finished
        group = self._reader.read(asker, places)
        # In a deploy, a process that has the new handler will soon be given the old partition too, and read it back.
        expects_read_back = self._tuning.clock() - topic.loaded_at < self._tuning.awaiting_seconds
        for place in places:
            finished_below, log_end, unread_from = group.progress[place.partition]
            if log_end is not None and log_end < topic.shortened.get(place, place.end):
                topic.shortened[place] = log_end
            if unread_from is not None and expects_read_back:
                finished_below = min(finished_below, unread_from)
            if finished_below >= topic.shortened.get(place, place.end):
                topic.finished.add(place)
        return group.positions


def gives_way(number: int, awaited: OldPlace, positions: Mapping[int, Position]) -> bool:
    """Whether partitions wait for each other in a circle, and this one is to go on.

    A partition that waits at a message which names some old count has finished its own events from the time of that
    count and of any lower one, since those were written earlier. So the lowest count of a circle waits for nothing.
    That proof needs the topic to have one relay, since two switch at different times. So it is used only in a circle.
    """
    if number not in positions or positions[number].awaited != awaited:
        return False
    place = awaited
    for _ in positions:
        other = positions.get(place.partition)
        if other is None or other.awaited is None or other.finished_below >= place.end:
            return False
        if place.partition == number:
            return True
        if (place := other.awaited).partitions < awaited.partitions:
            return False
    return False
