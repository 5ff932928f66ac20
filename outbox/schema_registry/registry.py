"""A schema registry, as the application declares it. No format's library is imported until a codec needs it."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from outbox.codec import Codec
from outbox.errors import ConfigurationError, OutboxError
from outbox.schema_registry.clients import Clients
from outbox.schema_registry.outages import RegistryUnavailableError

if TYPE_CHECKING:
    from outbox.schema_registry.base import RegistryCodec

log = logging.getLogger("outbox")

GivenSchema = Mapping[str, Any] | str | Path

_LONGEST_WAIT = 3


class Registry:
    """`properties` are those of confluent-kafka's `SchemaRegistryClient`. Nothing connects until it is needed.

    With `register=False`, `prepare` only looks up schemas that somebody has registered.
    """

    def __init__(self, url: str, *, register: bool = True, properties: Mapping[str, Any] | None = None) -> None:
        if not isinstance(url, str):
            raise ConfigurationError('A Registry needs its URL, such as "http://registry:8081", or "mock://" in tests.')
        self.clients, self.register = Clients(url, properties or {}), register
        self._codecs: dict[type, RegistryCodec] = {}
        self._asked_for: dict[RegistryCodec, OutboxError] = {}  # those that `prepare` has not finished, and why
        self._retrying: threading.Thread | None = None

    def avro(self, schema: GivenSchema, *, subject: str | None = None) -> Codec:
        """`schema` is a record whose fields have the names that the class writes in JSON."""
        with _extra("avro"):
            from outbox.schema_registry.avro import AvroCodec
        return AvroCodec(self, subject, _loaded(schema))

    def json_schema(self, schema: GivenSchema | None = None, *, subject: str | None = None) -> Codec:
        """By default the schema is made from the class."""
        with _extra("json-schema"):
            from outbox.schema_registry.json_schema import JsonSchemaCodec
        return JsonSchemaCodec(self, subject, None if schema is None else _loaded(schema))

    def protobuf(self, *, subject: str | None = None) -> Codec:
        """For a message class that protoc has generated."""
        with _extra("protobuf"):
            from outbox.schema_registry.protobuf import ProtobufCodec
        return ProtobufCodec(self, subject)

    def prepare(self, *classes: type) -> None:
        """Fetch the schemas' ids for these classes, or for all that are declared. `record` needs them, and never waits.

        Call it as the process starts. If it raises `RegistryUnavailableError`, it goes on trying in the background.
        """
        for kind in classes:
            if kind not in self._codecs:
                raise ConfigurationError(f"{getattr(kind, '__name__', kind)} is not declared with this registry.")
        codecs = [self._codecs[kind] for kind in classes or list(self._codecs)]
        for codec in codecs:
            codec.check()
        try:
            self._fetch(codecs)
        except RegistryUnavailableError:
            self._keep_trying()
            raise

    def add(self, codec: "RegistryCodec") -> None:
        self._codecs[codec.kind] = codec

    def why_unprepared(self, codec: "RegistryCodec") -> OutboxError:
        name, error = codec.kind.__name__, self._asked_for.get(codec)
        if error is None:
            return ConfigurationError(
                f"The id of {name}'s schema has not been fetched, and record() does not wait on the registry inside a "
                "transaction. Call registry.prepare() as the process starts, after the class is declared."
            )
        if isinstance(error, RegistryUnavailableError):
            self._keep_trying()  # a thread does not survive a fork
        return type(error)(f"Cannot record {name} until the id of its schema has been fetched. {error}")

    def _fetch(self, codecs: list["RegistryCodec"]) -> None:
        """A schema that the registry refuses does not keep the others from being prepared."""
        refusals = []
        with self.clients.brief() as client:
            for codec in (each for each in codecs if not each.is_prepared):
                try:
                    codec.prepare(client)
                except ConfigurationError as error:
                    self._asked_for[codec] = error
                    refusals.append(str(error))
                except RegistryUnavailableError as error:
                    self._asked_for |= dict.fromkeys(codecs, error)
                    raise
        if refusals:
            raise ConfigurationError(" ".join(refusals))

    def _keep_trying(self) -> None:
        if not (self._retrying and self._retrying.is_alive()):
            self._retrying = threading.Thread(target=self._try_until_answered, name="outbox-registry", daemon=True)
            self._retrying.start()

    def _try_until_answered(self) -> None:
        for failures in count():
            time.sleep(min(0.1 * (failures + 1), _LONGEST_WAIT))
            try:
                self._fetch(list(self._asked_for))
            except RegistryUnavailableError:
                continue
            except ConfigurationError as error:
                log.error("%s", error)
            else:
                log.info("The schema registry has answered, and its events can be recorded.")
            return


@contextmanager
def _extra(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ConfigurationError(f"{error}. Run `pip install 'sqlalchemy-outbox-relay[{name}]'`.") from None


def _loaded(schema: GivenSchema) -> dict[str, Any]:
    try:
        if not isinstance(schema, str | Path):
            return msgspec.json.decode(msgspec.json.encode(dict(schema)), type=dict[str, Any])
        return msgspec.json.decode(schema.read_bytes() if isinstance(schema, Path) else schema, type=dict[str, Any])
    except (OSError, TypeError, ValueError, msgspec.DecodeError) as error:
        raise ConfigurationError(f"A schema is a JSON object: a dict, its text, or its file's Path. {error}.") from None
