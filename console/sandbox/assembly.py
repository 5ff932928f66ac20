"""Choose the best PostgreSQL and Kafka that this machine can run, and start the two together."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from outbox.console.sandbox.containers import ContainerKafka, ContainerPostgres, docker_answers
from outbox.console.sandbox.jars import KafkaUnavailableError
from outbox.console.sandbox.kafka import Broker, LocalKafka
from outbox.console.sandbox.mock import MockKafka
from outbox.console.sandbox.postgres import LocalPostgres, Postgres, chosen_bin_dir
from outbox.console.sandbox.service import Service

Server = TypeVar("Server", bound=Service)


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
    with ExitStack() as stack:
        postgres: Postgres | None = None
        kafka: Broker | None = None
        if _uses_docker():
            # In turn, because the first container starts testcontainers' reaper, and two threads would each start one.
            if not chosen_bin_dir(postgres_bin):
                postgres = _container(stack, lambda: ContainerPostgres(postgres_settings))
            kafka = _container(stack, lambda: ContainerKafka(kafka_properties))
        # Kafka is the slow one, so it stays on this thread, where a signal can interrupt the wait.
        with ThreadPoolExecutor(max_workers=1) as pool:
            starting = None
            if postgres is None:
                postgres = stack.enter_context(closing(LocalPostgres(postgres_settings, bin_dir=postgres_bin)))
                starting = pool.submit(postgres.start)
            kafka = kafka or stack.enter_context(_local_broker(kafka_properties, brief, real_broker))
            if starting:
                starting.result()
        yield Sandbox(postgres, kafka)


@contextmanager
def lone_broker() -> Iterator[Broker]:
    """The same Kafka as a brief sandbox's, for an application that has its own PostgreSQL."""
    with ExitStack() as stack:
        container = _container(stack, ContainerKafka) if _uses_docker() else None
        yield container or stack.enter_context(_local_broker(None, brief=True, real_broker=False))


def _uses_docker() -> bool:
    return os.environ.get("SANDBOX_DOCKER") != "0" and docker_answers()


def _container(stack: ExitStack, make: Callable[[], Server]) -> Server | None:
    try:
        stack.enter_context(server := make())
        return server
    except Exception as error:  # Docker's client, requests and testcontainers each have their own
        print(f"A container could not start, so a local server takes its place. {error}", file=sys.stderr)
        return None


def _local_broker(properties: Mapping[str, str] | None, brief: bool, real_broker: bool) -> Broker:
    try:
        return LocalKafka(properties, brief=brief)
    except KafkaUnavailableError as reason:
        if real_broker or os.environ.get("SANDBOX_REAL_BROKER") == "1":
            raise KafkaUnavailableError(f"A real Kafka broker is required, so the mock will not do. {reason}") from None
        print(f"Using librdkafka's mock broker, not real Kafka. {reason}", file=sys.stderr)
        return MockKafka()
