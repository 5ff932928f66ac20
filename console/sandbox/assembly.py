"""Choose the best PostgreSQL and Kafka that this machine can run, and start the two together."""

import os
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from outbox.console.sandbox.containers import ContainerKafka, ContainerPostgres, docker_answers
from outbox.console.sandbox.jars import KafkaUnavailableError
from outbox.console.sandbox.kafka import Broker, LocalKafka
from outbox.console.sandbox.mock import MockKafka
from outbox.console.sandbox.postgres import LocalPostgres, Postgres, chosen_bin_dir


@dataclass(frozen=True)
class Sandbox:
    """A running PostgreSQL and Kafka."""

    postgres: Postgres
    kafka: Broker

    @property
    def database_url(self) -> str:
        return self.postgres.url

    @property
    def bootstrap_servers(self) -> str:
        return self.kafka.bootstrap_servers

    @property
    def broker(self) -> Literal["kafka", "mock"]:
        return self.kafka.kind

    def create_database(self, name: str | None = None) -> str:
        """Create an empty database, with a random name by default, and return its URL."""
        return self.postgres.create_database(name)

    def check(self) -> None:
        """Raise an `OutboxError` with the end of its log if either server is not running."""
        self.postgres.check()
        self.kafka.check()


@contextmanager
def sandbox(
    *,
    real_broker: bool = False,
    kafka_properties: Mapping[str, str] | None = None,
    postgres_settings: Mapping[str, str] | None = None,
    postgres_bin: str | Path | None = None,
    brief: bool = False,
) -> Iterator[Sandbox]:
    """Start PostgreSQL and Kafka on loopback, and remove them and their data on exit.

    Where real Kafka cannot run, the broker is librdkafka's mock and standard error says so. `real_broker=True`,
    or SANDBOX_REAL_BROKER=1 in the environment, raises `KafkaUnavailableError` instead. `brief` trades the
    JVM's top speed for a faster start. `postgres_bin`, or SANDBOX_POSTGRES_BIN, is the folder of the PostgreSQL to run.
    """
    in_docker = _uses_docker()
    with ExitStack() as stack:
        postgres = (
            ContainerPostgres(postgres_settings)
            if in_docker and not chosen_bin_dir(postgres_bin)
            else LocalPostgres(postgres_settings, bin_dir=postgres_bin)
        )
        stack.enter_context(closing(postgres))
        # Kafka is the slow one, so it stays on this thread, where a signal can interrupt the wait.
        with ThreadPoolExecutor(max_workers=1) as pool:
            postgres_started = pool.submit(postgres.start)
            kafka = (
                ContainerKafka(kafka_properties) if in_docker else _local_broker(kafka_properties, brief, real_broker)
            )
            stack.enter_context(kafka)
            postgres_started.result()
        yield Sandbox(postgres, kafka)


def lone_broker() -> Broker:
    """The same Kafka as a brief sandbox's, for an application that has its own PostgreSQL. Enter it to start it."""
    return ContainerKafka(None) if _uses_docker() else _local_broker(None, brief=True, real_broker=False)


def _uses_docker() -> bool:
    return os.environ.get("SANDBOX_DOCKER") != "0" and docker_answers()


def _local_broker(properties: Mapping[str, str] | None, brief: bool, real_broker: bool) -> Broker:
    try:
        return LocalKafka(properties, brief=brief)
    except KafkaUnavailableError as reason:
        if real_broker or os.environ.get("SANDBOX_REAL_BROKER") == "1":
            raise KafkaUnavailableError(f"A real Kafka broker is required, so the mock will not do. {reason}") from None
        print(f"Using librdkafka's mock broker, not real Kafka. {reason}", file=sys.stderr)
        return MockKafka()
