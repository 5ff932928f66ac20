"""Build Kafka clients from our defaults, the user's `[kafka]` table and the properties that the promises rest on."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException

from outbox.errors import ConfigurationError
from outbox.kafka.oauth import tokens_of
from outbox.kafka.refusals import Refusal, refusal_in
from outbox.pacing import LogThrottle
from outbox.settings import Settings

Client = TypeVar("Client")

_LOSES = "events could be lost"
_REORDERS = "a key's events could be reordered"
_SKIPS = "a consumer could skip events"
_OWNED = "the outbox sets it for each client"

# name: (the values that change nothing, why any other is refused)
_PROTECTED: dict[str, tuple[set[str], str]] = {
    "acks": ({"all", "-1"}, _LOSES),
    "request.required.acks": ({"all", "-1"}, _LOSES),
    "delivery.report.only.error": ({"false"}, _LOSES),
    "enable.idempotence": ({"true"}, _REORDERS),
    "enable.gapless.guarantee": ({"true"}, _REORDERS),
    "message.timeout.ms": ({"0"}, _REORDERS),
    "delivery.timeout.ms": ({"0"}, _REORDERS),
    "retries": (set(), _REORDERS),
    "message.send.max.retries": (set(), _REORDERS),
    "queuing.strategy": ({"fifo"}, _REORDERS),
    "transactional.id": (set(), "the relay names its own transactions, for the topics in fenced_topics"),
    "auto.offset.reset": ({"earliest", "smallest", "beginning"}, _SKIPS),
    "enable.auto.offset.store": ({"false"}, _SKIPS),
    "enable.auto.commit": (set(), _OWNED),
    "auto.commit.enable": (set(), _OWNED),
    "enable.partition.eof": ({"false"}, _OWNED),
    "isolation.level": ({"read_committed"}, "a consumer could act on aborted messages"),
    "check.crcs": ({"true"}, "a consumer could act on a message that was damaged on a disk or on the way"),
    "group.id": (set(), "the group is the Consumer's name"),
    "bootstrap.servers": (set(), "the brokers are the bootstrap_servers setting"),
    "metadata.broker.list": (set(), "the brokers are the bootstrap_servers setting"),
    "test.mock.num.brokers": (set(), _LOSES),
    "oauth_cb": (set(), "the hook is the kafka_oauth setting"),
}

# What a healthy start would warn about, and the error by which the relay's fast producer stops on purpose.
_EXPECTED = re.compile(
    r"gapless.guarantee is experimental|gap-less guarantee|GETPID.*Coordinator load in progress"
    r"|is a (consumer|producer) property and will be ignored"  # one [kafka] table serves both
)
REPEAT_SECONDS = 60

# Each failed login starts the client's bootstrap again, which resets its backoff to this, less up to half for jitter.
# librdkafka's default would make twenty TLS handshakes a second.
_SECURED = {"reconnect.backoff.ms": 500}
_OAUTH = {"security.protocol": "SASL_SSL", "sasl.mechanism": "OAUTHBEARER"}


class RepeatFilter(logging.Filter):
    """Passes each of librdkafka's complaints once a minute, where an outage would repeat it at every try."""

    def __init__(self) -> None:
        super().__init__()
        self._throttle = LogThrottle(REPEAT_SECONDS)

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno <= logging.DEBUG:
            return True
        message = record.getMessage()
        gist = re.sub(r"#\w+-\d+|\(after \d+ms[^)]*\)", "", message)  # without the client's number and the timing
        return not _EXPECTED.search(message) and self._throttle.allows(gist)


log = logging.getLogger("outbox.kafka")
log.addFilter(RepeatFilter())
SILENT = logging.Logger("silent", logging.CRITICAL + 1)  # for a client whose complaints are told in another way


class ClientLogger:
    """A client's logger. librdkafka tells why a connection was refused only in its log, and not what to do."""

    def __init__(self, settings: Settings) -> None:
        self._tokens = tokens_of(settings)
        self.refusal: Refusal | None = None

    def log(self, level: int, template: str, *values: object) -> None:
        if level > logging.DEBUG and (refusal := self.explain(template % values)):
            self.refusal = refusal
            log.warning("%s.", refusal)
        else:
            log.log(level, template, *values)

    def explain(self, complaint: str) -> Refusal | None:
        if "SASL authentication error" in complaint and self._tokens and (failure := self._tokens.failure):
            return failure
        return refusal_in(complaint)


class _OffsetReader(Consumer):
    def __init__(self, properties: dict[str, Any]) -> None:
        super().__init__(properties)
        self._logger: ClientLogger = properties["logger"]

    def list_topics(self, topic: str | None = None, timeout: float = -1) -> Any:
        """A refused login is told as such, and not as a "transport failure"."""
        self._logger.refusal = None
        try:
            return super().list_topics(topic, timeout)
        except KafkaException as error:
            if not self.assignment():  # or polling for the log could swallow a message
                self.poll(0)
            if refusal := self._logger.refusal:
                raise KafkaException(KafkaError(error.args[0].code(), str(refusal))) from None
            raise


def client(
    build: Callable[[dict[str, Any]], Client],
    settings: Settings,
    *,
    defaults: Mapping[str, Any],
    fixed: Mapping[str, Any],
) -> Client:
    """Build a client. The user's properties override `defaults` but not `fixed`."""
    properties = {
        "bootstrap.servers": settings.require("bootstrap_servers"),
        "logger": ClientLogger(settings),
        "socket.nagle.disable": True,
        "socket.keepalive.enable": True,
        "reconnect.backoff.max.ms": 2000,
        "topic.metadata.refresh.interval.ms": 5000,  # how soon a new topic, partition or permission is noticed
        **defaults,
        **_security(settings),
        **{name: value for name, value in settings.kafka.items() if not _is_protected(name, value)},
        **fixed,
    }
    try:
        return build(properties)
    except (KafkaException, TypeError, ValueError) as error:
        reason = error.args[0].str() if isinstance(error, KafkaException) else error
        file = re.search(r"(ssl\.[\w.]+\.location) failed", str(reason))
        fix = f"Set {file[1]} in [kafka] to a file that this process can read and unlock" if file else "Check [kafka]"
        raise ConfigurationError(f"The Kafka client refuses its settings: {reason}. {fix}.") from None


def offset_reader(settings: Settings, group: str, **defaults: Any) -> Consumer:
    """A client that can read a group's offsets and any partition. It never joins the group, and commits nothing."""
    defaults = {"client.id": "outbox-offset-reader", "fetch.wait.max.ms": 10, "fetch.queue.backoff.ms": 10} | defaults
    fixed = {
        "group.id": group,
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "auto.offset.reset": "earliest",
        "allow.auto.create.topics": False,
        "check.crcs": True,
    }
    return client(_OffsetReader, settings, defaults=defaults, fixed=fixed)


def _security(settings: Settings) -> dict[str, Any]:
    """The defaults that go with TLS, SASL and the hook. Raises for what would leave a client waiting in silence."""
    tokens = tokens_of(settings)
    given = (_OAUTH if tokens else {}) | settings.kafka
    protocol = str(given.get("security.protocol", "PLAINTEXT")).upper()
    mechanism = str(given.get("sasl.mechanisms") or given.get("sasl.mechanism")).upper()
    uses_oauth = protocol.startswith("SASL") and mechanism == "OAUTHBEARER"
    built_in = given.keys() & {"sasl.oauthbearer.method", "enable.sasl.oauthbearer.unsecure.jwt"}
    if tokens and (built_in or not uses_oauth):
        raise ConfigurationError(
            "kafka_oauth is set, but [kafka] logs in another way. Remove one of them, or from [kafka] remove "
            "sasl.mechanism, sasl.oauthbearer.method and any security.protocol but SASL_SSL or SASL_PLAINTEXT."
        )
    if uses_oauth and not (tokens or built_in):
        raise ConfigurationError(
            "[kafka] asks for OAUTHBEARER, and nothing gives it tokens. "
            'Set kafka_oauth to MODULE:NAME, or "sasl.oauthbearer.method" = "oidc" in [kafka].'
        )
    paced = _SECURED if protocol != "PLAINTEXT" and "reconnect.backoff.max.ms" not in given else {}
    return {**paced, **_OAUTH, "oauth_cb": tokens} if tokens else paced


def _is_protected(name: str, value: object) -> bool:
    """Whether we set this property ourselves, so the user's is left out. Raises if their value would void a promise."""
    plain, text = name.removeprefix("topic."), str(value).lower()  # librdkafka takes both spellings
    if plain == "partitioner" and text == "random":
        raise ConfigurationError(f"[kafka] partitioner = random is refused: {_REORDERS}. Choose one that hashes keys.")
    if plain not in _PROTECTED:
        return False
    harmless, reason = _PROTECTED[plain]
    if text not in harmless:
        raise ConfigurationError(f"[kafka] {name} is refused: {reason}. Remove it.")
    return True
