"""A throwaway PostgreSQL and Kafka on loopback, for the demo, the tests and the benchmarks."""

from outbox.console.sandbox.assembly import Sandbox, sandbox
from outbox.console.sandbox.jars import KafkaUnavailableError
from outbox.console.sandbox.kafka import KafkaNode, LocalKafka
from outbox.console.sandbox.postgres import LocalPostgres

__all__ = ["KafkaNode", "KafkaUnavailableError", "LocalKafka", "LocalPostgres", "Sandbox", "sandbox"]
