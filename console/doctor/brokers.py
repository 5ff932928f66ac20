"""Whether Kafka lets us and the live relays in, and whether each broker can be reached where it says it is."""

import socket
from concurrent.futures import Future

from confluent_kafka import KafkaError

from outbox.console.doctor.cluster import Unreachable
from outbox.console.doctor.findings import Finding, Findings, failure, ok
from outbox.console.doctor.installation import Installation
from outbox.kafka.clients import ClientLogger
from outbox.kafka.refusals import PROTOCOL
from outbox.lifecycle import in_background
from outbox.settings import Settings

_PROTOCOL = f"{PROTOCOL}."
_ADVERTISED = "Start that broker, open the way to it, or correct its advertised.listeners."
_ADDRESS = "Start Kafka, or correct bootstrap_servers."


def check(installation: Installation) -> Findings:
    if error := installation.kafka.exception():
        yield _refusal(error, installation.settings)
        return
    yield from _of_relays(installation)
    brokers = installation.cluster.metadata.brokers
    for broker, reached in [(each, _reach(each.host, each.port, installation.timeout)) for each in brokers.values()]:
        if error := reached.exception():
            yield failure(
                f"Broker {broker.id} gives its address as {broker.host}:{broker.port}, which does not answer: {error}.",
                _ADVERTISED,
            )
    yield ok(f"The cluster answers, with {len(brokers)} broker{'s' * (len(brokers) != 1)}.")


def _of_relays(installation: Installation) -> Findings:
    """A relay may have another login or network than the doctor's, so this repeats what each says of itself."""
    for relay in installation.live_processes:
        if relay.fault:
            fix = "Check that relay's login, and its way to the brokers. It resumes by itself."
            yield failure(f"Relay {relay.name} cannot publish: {relay.fault}.", fix)


def _reach(host: str | None, port: int, timeout: float) -> Future[None]:
    return in_background(lambda: socket.create_connection((host, port), timeout).close())


def _refusal(error: BaseException, settings: Settings) -> Finding:
    if not isinstance(error, Unreachable):
        return failure("The settings for Kafka are missing or wrong.", str(error))
    reason = str(error)
    if known := ClientLogger(settings).explain(reason):
        return failure(f"{known.cause}: {reason}", f"{known.fix}.")
    if error.code == KafkaError._AUTHENTICATION:
        return failure(f"Kafka refuses the login: {reason}", "Correct the sasl properties in [kafka].")
    if error.code == KafkaError._SSL:
        fix = f"Check ssl.ca.location and any client certificate in [kafka]. Or the listener has no TLS. {_PROTOCOL}"
        return failure(f"TLS to Kafka fails: {reason}", fix)
    if error.is_advertised:
        return failure(f"Kafka answers, but gives an address that does not: {reason}", _ADVERTISED)
    if "Disconnected" in reason or "handshake" in reason:
        return failure(f"Kafka hangs up: {reason}", _PROTOCOL)
    return failure(f"Cannot reach Kafka: {reason}", _ADDRESS)
