"""The last resort: librdkafka's built-in mock broker, which lives inside this process."""

from confluent_kafka import Producer

from outbox.console.sandbox.kafka import Broker
from outbox.errors import OutboxError


class MockKafka(Broker):
    """Enough of Kafka to produce and consume. It has no admin API, and keeps only the last 5 MiB of a partition."""

    kind = "mock"

    def __init__(self) -> None:
        super().__init__()
        # The broker lasts as long as the client that asked for it.
        host = Producer({"test.mock.num.brokers": 1, "log_level": 0})
        self._resources.callback(host.close)
        (broker,) = host.list_topics(timeout=10).brokers.values()
        self.bootstrap_servers = f"{broker.host}:{broker.port}"

    def start(self) -> None:
        """It has been ready since construction."""

    def stop(self, kill: bool = False) -> None:
        raise OutboxError("The mock broker cannot be stopped and restarted. Pass real_broker=True to sandbox().")

    def check(self) -> None:
        """It cannot die apart from this process."""
