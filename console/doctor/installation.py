"""The installation under examination. Each fact is fetched once, for all the checks that need it."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Literal

import psycopg

from outbox.console.doctor.cluster import Cluster
from outbox.console.doctor.findings import Unchecked
from outbox.console.doctor.grants import Role
from outbox.db.connection import DatabaseConnection
from outbox.errors import OutboxError
from outbox.lifecycle import in_background
from outbox.monitoring import collector
from outbox.monitoring.snapshot import ProcessState
from outbox.relay.timers import cron
from outbox.settings import Settings

Use = Literal["named", "schedules", "subscriptions", "pending", "delayed", "held", "sent"]

_TOPICS: dict[Use, str] = {
    "subscriptions": "SELECT DISTINCT topic FROM {schema}.subscriptions",
    "pending": "SELECT topic FROM {schema}.pending_topics",
    "delayed": "SELECT DISTINCT topic FROM {schema}.scheduled",
    "held": "SELECT DISTINCT topic FROM {schema}.held WHERE state NOT IN ('discarded', 'expired')",
    "sent": """
        SELECT DISTINCT topic FROM (
            SELECT event_id FROM {schema}.sent WHERE sent_at > now() - interval '1 day'
            ORDER BY sent_at DESC LIMIT 20000
        ) AS recent, LATERAL (SELECT topic FROM {schema}.events WHERE id = event_id OFFSET 0) AS event""",
}


class Installation:
    def __init__(self, settings: Settings, role: Role | None, topics: Iterable[str], timeout: float) -> None:
        self.settings, self.role, self.timeout = settings, role, timeout
        self._named = list(topics)
        self.unread: dict[Use, Exception] = {}  # the places that `uses` could not look in
        # Both at once, so that two silent servers cost one timeout.
        self.postgres = in_background(lambda: DatabaseConnection.read_only(settings, timeout))
        self.kafka = in_background(lambda: Cluster(settings, timeout))

    def close(self) -> None:
        if not self.postgres.exception():
            self.postgres.result().close()

    @property
    def database(self) -> DatabaseConnection:
        if self.postgres.exception():
            raise Unchecked("There is no connection to PostgreSQL")
        if self.postgres.result().driver.closed:
            raise Unchecked("The connection to PostgreSQL was lost")
        return self.postgres.result()

    @property
    def cluster(self) -> Cluster:
        if self.kafka.exception():
            raise Unchecked("There is no connection to Kafka")
        return self.kafka.result()

    @cached_property
    def uses(self) -> dict[str, list[Use]]:
        """The topics that this outbox has to do with, and how."""
        found: dict[str, list[Use]] = defaultdict(list)
        sources: list[Use] = ["named", "schedules", *_TOPICS]
        for use in sources:
            try:
                for topic in self._topics_of(use):
                    found[topic].append(use)
            except (OutboxError, psycopg.Error) as error:
                self.unread[use] = error
        return dict(sorted(found.items()))

    @cached_property
    def properties(self) -> dict[str, dict[str, str] | Unchecked]:
        """Of those topics that exist."""
        existing = self.cluster.metadata.topics
        found = self.cluster.topic_properties(topic for topic in self.uses if topic in existing)
        if self.unread and not found:
            raise Unchecked("The topics in use are not known")
        return found

    @cached_property
    def live_processes(self) -> list[ProcessState]:
        with suppress(Unchecked, psycopg.Error):  # other checks report on the database, and an app's role may not look
            return collector.live_processes(self.database.rows)
        return []

    def is_published(self, topic: str) -> bool:
        """Whether the relay feeds this topic. One that is only read may be another service's."""
        return self.uses[topic] != ["subscriptions"]

    def _topics_of(self, use: Use) -> set[str]:
        if use == "named":
            return set(self._named)
        if use == "schedules":
            return {schedule.topic for schedule in cron.read(self.settings).values()}
        return {row.topic for row in self.database.rows(_TOPICS[use])}
