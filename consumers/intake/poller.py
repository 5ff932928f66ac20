"""The thread that talks to Kafka. It runs no handler, so a slow one cannot get it evicted from its group.

The group gives it a partition. It then loads the position, seeks there, and fetches for as long as there is room.
Whenever the position or the log turns out not to be what it was, the partition goes back to being loaded.
"""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition
from sqlalchemy import exc

from outbox import backoff
from outbox.consumers.dispatch.dispatcher import Dispatcher
from outbox.consumers.intake.assignment import Assignment
from outbox.consumers.intake.client import MessageReader, group_member
from outbox.consumers.intake.group_progress import ProgressReader
from outbox.consumers.intake.loading import PositionLoader
from outbox.consumers.intake.logs import LogInspector
from outbox.consumers.intake.moved_keys import MovedKeys
from outbox.consumers.intake.routing import Router
from outbox.consumers.intake.saving import PositionSaver
from outbox.consumers.intake.screening import Screening
from outbox.consumers.intake.verifying import Fetched, Verifier
from outbox.consumers.routes import Routes
from outbox.consumers.scheduling.partitions import PartitionName
from outbox.consumers.storage.crashes import CrashDetector
from outbox.consumers.storage.store import Store, is_another_instance, is_outage
from outbox.consumers.tuning import Tuning
from outbox.db import database
from outbox.errors import OutboxError
from outbox.kafka.commits import read_commit
from outbox.lifecycle import in_background
from outbox.monitoring.liveness import Liveness
from outbox.pacing import LogThrottle
from outbox.settings import Settings

log = logging.getLogger("outbox.consumers")

POLL_SECONDS = 0.1
MESSAGES_PER_POLL = 500
LOOKS_BEFORE_PAUSING = 5
REFUSALS_BEFORE_REJOINING = 3


class Poller:
    def __init__(
        self,
        consumer: str,
        settings: Settings,
        routes: Routes,
        store: Store,
        dispatcher: Dispatcher,
        crashes: CrashDetector,
        liveness: Liveness,
        tuning: Tuning,
        alias: str | None = None,
    ) -> None:
        """`consumer` is the stored name, and `alias` the one that this process runs under, if that differs."""
        self._alias = alias
        self._consumer, self._routes, self._dispatcher = consumer, routes, dispatcher
        self._crashes, self._liveness, self._clock = crashes, liveness, tuning.clock
        self._settings, self._store, self._tuning = settings, store, tuning
        self._inspector = LogInspector(consumer, settings)
        self._screening = Screening(consumer, routes, store)
        self._reader = MessageReader(consumer, settings.ignore_id_header)
        self._verifier = Verifier(consumer, self._inspector, tuning)
        self._throttle = LogThrottle(3, tuning.clock)
        self._make_client()

        # A partition that the group has given us is in one of the first two.
        self._to_load: set[PartitionName] = set()
        self._assignments: dict[PartitionName, Assignment] = {}
        self._fetching: set[PartitionName] = set()  # the client is at the assignment's read_offset, and is not paused
        self._paused: set[PartitionName] = set()
        self._failed_loads, self._load_at = 0, 0.0

    def run(self) -> None:
        self._subscribe()
        try:
            while not self._dispatcher.ended.is_set():
                self._liveness.beat()
                self._saver.tick(list(self._assignments.values()))
                self._verifier.check_quiet(self._assignments.values())
                self._unload_outdated()
                self._leave_recreated_topics()
                self._rejoin_if_contested()
                self._load()
                self._review_waits()
                self._regulate()
                # consume() waits for a full batch, so it only collects what is there already. A rebalance can happen
                # inside either call, so each one's messages are taken before the next.
                if (first := self._client.poll(POLL_SECONDS)) is not None:
                    self._take([first])
                    self._take(self._client.consume(MESSAGES_PER_POLL, 0))
        except KafkaException as error:
            raise OutboxError(f"The Kafka client has stopped: {error.args[0].str()}") from None
        finally:
            self._dispatcher.draining.set()
            with closing(self._inspector):
                self._client.close()

    def _make_client(self) -> None:
        consumer, store, inspector = self._consumer, self._store, self._inspector
        client = self._client = group_member(consumer, self._settings, self._committed)
        self._loader = PositionLoader(
            consumer, self._routes, store, self._crashes, client, inspector, self._screening, self._clock
        )
        self._saver = PositionSaver(consumer, self._alias, store, self._dispatcher, client, self._tuning)
        progress = ProgressReader(consumer, self._routes, store, client, inspector)
        self._moved_keys = MovedKeys(consumer, progress, self._tuning)
        self._router = Router(self._routes, self._moved_keys, self._screening, self._dispatcher)

    def _subscribe(self) -> None:
        self._client.subscribe(self._routes.topics, on_assign=self._assigned, on_revoke=self._revoked)

    def _leave_recreated_topics(self) -> None:
        """Our client may never fetch from them again, as logs.py explains. Once they are unloaded, it is replaced."""
        recreated = self._inspector.recreated
        loaded = [it for (topic, _), it in self._assignments.items() if topic in recreated]
        for it in loaded:
            it.is_broken = True
        if recreated and not loaded:
            log.info("Consumer %r joins its group again, because a topic was made again.", self._consumer)
            recreated.clear()
            self._client.close()  # which revokes the other partitions
            self._make_client()
            self._subscribe()

    def _rejoin_if_contested(self) -> None:
        """Another process keeps taking our positions over, and the group has told us of no change.

        So one of the two has a client that has dropped out of the group without giving up its partitions. Neither can
        tell which, and they would undo each other's progress for ever. Such a client may never finish closing.
        """
        if self._saver.refusals >= REFUSALS_BEFORE_REJOINING:
            log.warning(
                "Consumer %r joins its group again, because another process has its partitions too.", self._consumer
            )
            old = self._client
            self._revoked(old, [TopicPartition(*name) for name in self._to_load | self._assignments.keys()])
            self._make_client()
            self._subscribe()
            in_background(old.close, "outbox-closing")

    def _take(self, messages: list[Message]) -> None:
        envelopes, ends = self._reader.read(messages)
        fetches = [
            Fetched(self._assignments[name], envelopes[name], ends[name]) for name in ends if name in self._fetching
        ]
        fetches = [fetched for fetched in fetches if fetched.envelopes or fetched.end != fetched.assignment.read_offset]
        self._fetching -= {fetched.assignment.name for fetched in fetches}  # unless all is routed, we seek again
        for fetched in self._verifier.accept(fetches):
            try:
                if self._router.route(fetched):
                    self._fetching.add(fetched.assignment.name)
            except exc.SQLAlchemyError as error:
                if not (is_outage(error) or is_another_instance(error)):
                    raise
                self._dispatcher.drop([fetched.assignment.partition])  # to be loaded again, once the database is back

    def _unload_outdated(self) -> None:
        """The events in memory from a broken log are finished first: Kafka may no longer have them."""
        if outdated := [
            it
            for it in self._assignments.values()
            if it.partition.revoked or (it.is_broken and self._dispatcher.first_unfinished([it.partition]) == [None])
        ]:
            self._unload(outdated)

    def _unload(self, assignments: list[Assignment]) -> None:
        self._dispatcher.drop([it.partition for it in assignments])
        self._saver.save_now(assignments)
        for it in assignments:
            del self._assignments[it.name]
            self._fetching.discard(it.name)
            self._to_load.add(it.name)

    def _load(self) -> None:
        names = sorted(name for name in self._to_load if name[0] not in self._inspector.recreated)
        if not names or self._clock() < self._load_at or self._dispatcher.draining.is_set():
            return
        loaded: list[Assignment] = []
        controls = self._dispatcher.controls()
        with self._through_outage():
            loaded = self._loader.load(names)
            unanswered = len(names) - len(loaded) - len(self._loader.first_offsets.too_early)
            if unanswered and self._throttle.allows():
                log.warning("Consumer %r is waiting for Kafka to answer for %d partitions.", self._consumer, unanswered)
        if loaded:
            instance = loaded[0].partition.instance
            if stale := [it for it in self._assignments.values() if it.partition.instance != instance]:
                self._unload(stale)
            self._assignments |= {it.name: it for it in loaded}
            self._to_load -= self._assignments.keys()
            self._moved_keys.begin(loaded)
            self._dispatcher.assign((it.partition for it in loaded), controls)
            log.info("Consumer %r has %d partitions.", self._consumer, len(self._assignments))
        self._failed_loads = 0 if loaded else self._failed_loads + 1
        self._load_at = 0 if loaded else self._clock() + backoff.delay(self._failed_loads, 0.1, 3)

    def _review_waits(self) -> None:
        if waiting := [it for it in self._assignments.values() if it.awaited]:
            with self._through_outage():
                self._moved_keys.review(waiting)

    @contextmanager
    def _through_outage(self) -> Iterator[None]:
        self._liveness.rest()  # a server that is silent can take any time
        try:
            yield
        except (KafkaException, exc.SQLAlchemyError) as error:
            from_kafka = isinstance(error, KafkaException)
            if error.args[0].fatal() if from_kafka else not (is_outage(error) or is_another_instance(error)):
                raise
            if self._throttle.allows():
                reason = error.args[0].str() if from_kafka else database.describe(error)
                log.warning("Consumer %r is waiting for its positions: %s.", self._consumer, reason)

    def _regulate(self) -> None:
        """Fetch the partitions that are loaded, have room in the buffer and wait for no other, and pause the rest."""
        dispatcher = self._dispatcher
        # Pausing throws away what the client has fetched, so handlers that are nearly keeping up are waited for.
        full = dispatcher.to_pause()
        for _ in range(LOOKS_BEFORE_PAUSING):
            if full and not dispatcher.ended.wait(POLL_SECONDS / LOOKS_BEFORE_PAUSING):
                full = dispatcher.to_pause(fill=0.95)
        for partition in [*full, *dispatcher.to_resume()]:
            partition.paused = not partition.paused
        wanted = {name for name, it in self._assignments.items() if it.wants_messages}
        if unwanted := (self._to_load | self._assignments.keys()) - wanted - self._paused:
            self._client.pause([TopicPartition(*name) for name in unwanted])
            self._paused |= unwanted
        self._fetching &= wanted
        for name in wanted - self._fetching:
            with suppress(KafkaException):  # the client cannot seek until it has begun on the partition
                self._client.seek(TopicPartition(*name, self._assignments[name].read_offset))
                self._fetching.add(name)
        self._resume(self._paused & self._fetching)

    def _resume(self, names: set[PartitionName]) -> None:
        if names:
            self._client.resume([TopicPartition(*name) for name in names])
            self._paused -= names

    def _assigned(self, client: object, given: list[TopicPartition]) -> None:
        if client is not self._client:  # one that has been replaced, and is closing on another thread
            return
        self._saver.refusals = 0
        self._to_load |= {(each.topic, each.partition) for each in given}
        self._failed_loads, self._load_at = 0, 0.0
        self._inspector.watch(self._routes.topics)

    def _revoked(self, client: object, given: list[TopicPartition]) -> None:
        if client is not self._client:
            return
        names = {(each.topic, each.partition) for each in given}
        assignments = [self._assignments[name] for name in names & self._assignments.keys()]
        self._liveness.rest()  # for as long as a call may take
        self._dispatcher.drop([it.partition for it in assignments])
        self._dispatcher.wait_for_revoked()
        if assignments:
            self._unload(assignments)
        self._to_load -= names
        self._saver.refusals = 0
        self._resume(self._paused & names)  # a pause would outlast the assignment
        with suppress(exc.SQLAlchemyError):  # the next owner then tracks its first calls, as after a crash
            self._crashes.hand_over(names)

    def _committed(self, error: KafkaError | None, partitions: list[TopicPartition]) -> None:
        for each in partitions if error is None else ():
            if not each.error and (it := self._assignments.get((each.topic, each.partition))):
                it.committed = read_commit(each)
