"""Whether this relay can reach Kafka. A standby sends no events, so it has to ask."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient

from outbox.kafka import clients
from outbox.lifecycle import ThreadGroup
from outbox.relay.state import RelayProgress
from outbox.settings import Settings

ASK_EVERY, ANSWER_WITHIN = 1.0, 1.5
SILENT_AFTER = 3.0  # seconds without an answer, after which the relay says that it cannot publish


@contextmanager
def probing(settings: Settings, progress: RelayProgress) -> Iterator[None]:
    """Keep `progress.unreachable` up to date. The publisher has the same settings, and reports any mistake in them."""
    threads = ThreadGroup()
    threads.start("probe", lambda: _Probe(settings).run(progress, threads.ended))
    try:
        yield
    finally:
        threads.ended.set()
        threads.join(ANSWER_WITHIN + 0.5)


class _Probe:
    def __init__(self, settings: Settings) -> None:
        self._explain = clients.ClientLogger(settings).explain
        self._errors: list[KafkaError] = []
        # The producer logs the same complaints.
        fixed = {"error_cb": self._errors.append, "logger": clients.SILENT, "allow.auto.create.topics": False}
        self._admin = clients.client(AdminClient, settings, defaults={"client.id": "outbox-probe"}, fixed=fixed)

    def run(self, progress: RelayProgress, ended: threading.Event) -> None:
        answered_at = time.monotonic()
        while not ended.is_set():
            is_publishing = time.monotonic() - progress.sent_at < ASK_EVERY
            answers = is_publishing or self._controller_answers() or (not ended.is_set() and self._any_broker_answers())
            self._admin.poll(0)
            if answers:
                answered_at, progress.unreachable = time.monotonic(), None
                progress.has_reached_kafka = True
            elif time.monotonic() - answered_at > SILENT_AFTER:
                refusal = next(filter(None, (self._explain(error.str()) for error in self._errors)), None)
                progress.unreachable = str(refusal or progress.unreachable or "no Kafka broker answers")
            self._errors.clear()
            ended.wait(ASK_EVERY)

    def _controller_answers(self) -> bool:
        """This request names no topic, so it needs no permission, and puts no denial in a broker's log."""
        return self._admin.describe_cluster(request_timeout=ANSWER_WITHIN).exception() is None

    def _any_broker_answers(self) -> bool:
        """A bootstrap address, whose id is -1, does not count: events go to the addresses that brokers advertise."""
        with suppress(KafkaException):
            return bool(self._admin.list_topics("__consumer_offsets", timeout=ANSWER_WITHIN).orig_broker_id >= 0)
        return False
