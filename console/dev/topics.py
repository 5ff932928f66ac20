"""Create the topics that are missing, with the broker's default partitions and replicas."""

import logging
from collections.abc import Iterable

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, NewTopic  # type: ignore[attr-defined]

from outbox.kafka import clients
from outbox.pacing import LogThrottle
from outbox.settings import Settings

log = logging.getLogger("outbox.dev")

KAFKA_SECONDS = 5
WARN_EVERY = 60


class TopicMaker:
    def __init__(self, settings: Settings) -> None:
        self._admin = clients.client(AdminClient, settings, defaults={"client.id": "outbox-dev"}, fixed={})
        self._existing: set[str] = set()
        self._warnings = LogThrottle(WARN_EVERY)

    def ensure(self, topics: Iterable[str]) -> None:
        """A failure is only logged. The services wait for a missing topic, and the next call tries again."""
        if not (asked := [NewTopic(name) for name in sorted(set(topics) - self._existing)]):
            return
        for name, answer in self._admin.create_topics(asked, request_timeout=KAFKA_SECONDS).items():
            try:
                answer.result()
                log.info("Created topic %s.", name)
            except KafkaException as error:
                if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                    if self._warnings.allows(name):
                        log.warning("Cannot create topic %r, if it is missing: %s", name, error.args[0].str())
                    continue
            self._existing.add(name)
        self._admin.poll(0)  # which writes its log
