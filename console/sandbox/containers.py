"""PostgreSQL and Kafka through testcontainers, where a Docker engine answers."""

import shlex
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec

import psycopg

from outbox.console.sandbox.kafka import DEFAULT_PROPERTIES, Broker, probe_broker
from outbox.console.sandbox.ports import HOST, reserved_port
from outbox.console.sandbox.postgres import DEFAULT_SETTINGS, ROLE, Postgres
from outbox.console.sandbox.process import LOG_TAIL_LINES
from outbox.console.sandbox.service import wait_until_ready
from outbox.errors import OutboxError

POSTGRES_IMAGE = "postgres:17"
KAFKA_IMAGE = "apache/kafka:4.4.0"


def docker_answers() -> bool:
    if find_spec("testcontainers") is None:
        return False
    import docker

    try:
        with closing(docker.from_env(timeout=5)) as client:
            return bool(client.ping())
    except (docker.errors.DockerException, OSError):
        return False


class Container:
    """One container whose single published port has the same number inside and on loopback."""

    def __init__(
        self, image: str, port: int, env: Mapping[str, str], resources: ExitStack, command: str | None = None
    ) -> None:
        from testcontainers.core.container import DockerContainer

        self._image = image
        self._resources = resources
        self._created = False
        self._container = DockerContainer(image, command=command, env=dict(env))
        # with_bind_ports() takes no host address, and Docker's default is every interface.
        self._container.ports[f"{port}/tcp"] = (HOST, port)  # type: ignore[assignment]

    def start(self) -> None:
        if self._created:
            self._container.get_wrapped_container().start()
        else:
            self._resources.enter_context(self._container)
            self._created = True

    def stop(self, signal: str) -> None:
        container = self._container.get_wrapped_container()
        container.kill(signal)
        container.wait(timeout=60)

    def check(self) -> None:
        container = self._container.get_wrapped_container()
        container.reload()
        if container.status != "running":
            raise self.failure("has exited")

    def failure(self, what: str) -> OutboxError:
        tail = self._container.get_wrapped_container().logs(tail=LOG_TAIL_LINES).decode(errors="replace")
        return OutboxError(f"The {self._image} container {what}. The end of its log:\n{tail}")


class ContainerPostgres(Postgres):
    def __init__(self, settings: Mapping[str, str] | None = None) -> None:
        super().__init__()
        env = {"POSTGRES_USER": ROLE, "POSTGRES_PASSWORD": self._password, "PGPORT": str(self.port)}
        options = [f"--{name}={value}" for name, value in {**DEFAULT_SETTINGS, **(settings or {})}.items()]
        self._container = Container(POSTGRES_IMAGE, self.port, env, self._resources, shlex.join(["postgres", *options]))

    def start(self) -> None:
        self._container.start()
        wait_until_ready(self._probe, psycopg.OperationalError, check=self.check, failure=self._container.failure)

    def stop(self, kill: bool = False) -> None:
        self._container.stop("SIGQUIT" if kill else "SIGINT")

    def check(self) -> None:
        self._container.check()


class ContainerKafka(Broker):
    def __init__(self, properties: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self._port = self._resources.enter_context(reserved_port())
        self.bootstrap_servers = f"{HOST}:{self._port}"
        merged = {**DEFAULT_PROPERTIES, **(properties or {}), **self._identity()}
        env = {f"KAFKA_{name.upper().replace('.', '_')}": value for name, value in merged.items()}
        self._container = Container(KAFKA_IMAGE, self._port, env, self._resources)

    def start(self) -> None:
        self._container.start()
        probe = partial(probe_broker, self._port, node_id=1)
        wait_until_ready(probe, ConnectionError, check=self.check, failure=self._container.failure)

    def stop(self, kill: bool = False) -> None:
        self._container.stop("SIGKILL" if kill else "SIGTERM")

    def check(self) -> None:
        self._container.check()

    def _identity(self) -> dict[str, str]:
        return {
            "node.id": "1",
            "process.roles": "broker,controller",
            "listeners": f"PLAINTEXT://:{self._port},CONTROLLER://{HOST}:9093",
            "advertised.listeners": f"PLAINTEXT://{self.bootstrap_servers}",
            "controller.quorum.voters": f"1@{HOST}:9093",
            "controller.listener.names": "CONTROLLER",
        }
