"""What Kafka says of itself, and the commands that would change it."""

import re
import shlex
import time
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    ClusterMetadata,
    ConfigResource,
    ResourceType,
)

from outbox.console.doctor.findings import Unchecked
from outbox.errors import OutboxError
from outbox.kafka import clients
from outbox.relay.publishing.transactional import ID_PREFIX, TIMEOUT_SECONDS
from outbox.settings import STOCK_BROKER_LIMIT, Settings

COPIES, COPIES_TO_ACKNOWLEDGE = 3, 2

# A broker that refuses the login or the TLS handshake will do so again, so there is no point in waiting.
REFUSALS = (KafkaError._AUTHENTICATION, KafkaError._SSL)

_NAME = {"client.id": "outbox-doctor"}


class Denied(Unchecked):
    """The login may not read a topic's settings."""


class Unreachable(OutboxError):
    def __init__(self, errors: list[KafkaError], timeout: float) -> None:
        specific = [each for each in errors if each.code() != KafkaError._ALL_BROKERS_DOWN]
        # The client calls an address "host:port/id" once a broker has advertised it, and "host:port/bootstrap" before.
        advertised = [each for each in specific if re.match(r"\S+/\d+: ", each.str())]
        telling = [each for each in errors if each.code() in REFUSALS] or advertised or specific
        self.is_advertised = bool(advertised)
        self.code = telling[0].code() if telling else KafkaError._TIMED_OUT
        # librdkafka gives no reason when a broker closes an open connection, as a SASL listener does to a plain client.
        otherwise = "Disconnected with no reason given" if errors else f"no answer in {timeout:g} s"
        super().__init__(telling[0].str() if telling else otherwise)


def _is_hopeless(errors: list[KafkaError]) -> bool:
    """Whether a broker has refused us, or every address has failed several times over."""
    refused = any(each.code() in REFUSALS or "SSL handshake failed" in each.str() for each in errors)
    return refused or sum(each.code() == KafkaError._ALL_BROKERS_DOWN for each in errors) >= 4


class _Reported(dict[str, str]):
    """A topic's settings. Some services that speak Kafka's protocol leave out those that they do not have."""

    def __missing__(self, name: str) -> str:
        raise Unchecked(f"Kafka does not report the setting {name}")


class Cluster:
    def __init__(self, settings: Settings, timeout: float) -> None:
        self._settings, self._timeout = settings, timeout
        errors: list[KafkaError] = []
        fixed = {"error_cb": errors.append, "logger": clients.SILENT, "allow.auto.create.topics": False}
        self._admin = clients.client(AdminClient, settings, defaults=_NAME, fixed=fixed)
        self.metadata = self._first_answer(errors)

    def topic_properties(self, topics: Iterable[str]) -> dict[str, dict[str, str] | Unchecked]:
        asked = self._describe(ResourceType.TOPIC, list(topics))
        return {resource.name: self._properties(answer) for resource, answer in asked.items()}

    def creates_topics(self) -> bool | None:
        """None if the broker will not say."""
        value = self.broker_property("auto.create.topics.enable")
        return None if value is None else value == "true"

    def broker_property(self, name: str) -> str | None:
        """None if the broker will not say."""
        (answer,) = self._describe(ResourceType.BROKER, [str(min(self.metadata.brokers))]).values()
        found = self._properties(answer)
        return found.get(name) if isinstance(found, dict) else None

    def transactions_error(self) -> KafkaError | None:
        """Why Kafka gives this login no transactional producer. None is begun, and nothing is written to a topic.

        Taking an id fences whoever had it. This one comes under the relays' ACL, but theirs end in hexadecimal digits.
        """
        fixed = {"transactional.id": f"{ID_PREFIX}doctor", "transaction.timeout.ms": TIMEOUT_SECONDS * 1000}
        producer = clients.client(Producer, self._settings, defaults=_NAME, fixed=fixed | {"logger": clients.SILENT})
        try:
            producer.init_transactions(self._timeout)
        except KafkaException as raised:
            error: KafkaError = raised.args[0]
            return error
        return None

    def command(self, tool: str, *arguments: str) -> str:
        """Kafka's own tools take TLS and SASL settings from a file, which the operator has to supply."""
        protocol = str(self._settings.kafka.get("security.protocol", "plaintext")).lower()
        secured = self._settings.kafka_oauth or protocol != "plaintext"
        login = ["--command-config", "client.properties"] if secured else []
        servers = self._settings.require("bootstrap_servers")
        return shlex.join([f"{tool}.sh", "--bootstrap-server", servers, *login, *arguments])

    def create_command(self, topic: str) -> str:
        """For a topic that passes the other checks."""
        copies, largest = min(COPIES, len(self.metadata.brokers)), self._settings.max_event_bytes
        shape = ["--partitions", "6", "--replication-factor", str(copies)]
        shape += ["--config", f"min.insync.replicas={min(copies, COPIES_TO_ACKNOWLEDGE)}"]
        shape += ["--config", f"max.message.bytes={max(largest, STOCK_BROKER_LIMIT)}"]
        return self.command("kafka-topics", "--create", "--topic", topic, *shape)

    def alter_command(self, topic: str, name: str, value: object) -> str:
        return self.command("kafka-configs", "--alter", "--topic", topic, "--add-config", f"{name}={value}")

    def allow_command(self, operation: str, *resource: str) -> str:
        """A certificate's or a token's principal is the broker's to derive, so the operator has to fill that in."""
        principal = f"User:{self._settings.kafka.get('sasl.username', 'NAME')}"
        return self.command("kafka-acls", "--add", "--allow-principal", principal, "--operation", operation, *resource)

    def _first_answer(self, errors: list[KafkaError]) -> ClusterMetadata:
        """Short tries first, so that a refusal is told at once. Each is longer, for a slow link."""
        deadline, patience = time.monotonic() + self._timeout, 0.25
        while (left := deadline - time.monotonic()) > 0 and not _is_hopeless(errors):
            with suppress(KafkaException):
                return self._admin.list_topics(timeout=min(patience, left))  # naming a topic could create it
            self._admin.poll(0)
            patience *= 2
        raise Unreachable(errors, self._timeout)

    def _describe(self, kind: ResourceType, names: list[str]) -> dict[ConfigResource, Future[Any]]:
        resources = [ConfigResource(kind, name) for name in names]
        return self._admin.describe_configs(resources, request_timeout=self._timeout) if names else {}

    def _properties(self, answer: Future[Any]) -> dict[str, str] | Unchecked:
        try:
            return _Reported({name: it.value for name, it in answer.result().items() if it.value is not None})
        except KafkaException as error:
            kind = Denied if error.args[0].code() == KafkaError.TOPIC_AUTHORIZATION_FAILED else Unchecked
            return kind(f"Kafka did not give its settings, which needs DescribeConfigs: {error.args[0].str()}")
