"""A registry's HTTP clients, and what their errors mean."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from outbox.errors import ConfigurationError
from outbox.schema_registry.outages import registry_outage

if TYPE_CHECKING:
    from confluent_kafka.schema_registry import SchemaRegistryClient

# The client's own default is to wait for ever. Whoever calls it here also tries again, so the client need not.
_DEFAULTS = {"timeout": 5, "max.retries": 0}


class Clients:
    def __init__(self, url: str, properties: Mapping[str, Any]) -> None:
        self._properties = {**_DEFAULTS, **properties, "url": url}
        self._is_mock = url.startswith("mock://")  # its schemas live in the client, so there can be only one
        self._lasting: dict[int, SchemaRegistryClient] = {}
        self._lock = threading.Lock()

    def lasting(self) -> "SchemaRegistryClient":
        """One for each process. After a fork, two that shared a connection could read each other's answers."""
        process = 0 if self._is_mock else os.getpid()
        if process not in self._lasting:
            with self._lock:
                if process not in self._lasting:
                    self._lasting[process] = self._new()
        return self._lasting[process]

    @contextmanager
    def brief(self) -> Iterator["SchemaRegistryClient"]:
        """It is closed afterwards, so a serializer that keeps it can never wait on the network again."""
        if self._is_mock:
            yield self.lasting()
        else:
            with self._new() as client:
                yield client

    def _new(self) -> "SchemaRegistryClient":
        from confluent_kafka.schema_registry import SchemaRegistryClient

        try:
            return SchemaRegistryClient.new_client(self._properties)
        except (ValueError, TypeError, OSError) as error:
            cause = str(error).replace(self._properties["url"] or "\0", "(its URL)")  # which may have a password
            raise ConfigurationError(f"The schema registry's URL or properties are wrong: {cause}.") from None


@contextmanager
def raising_outages() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if outage := registry_outage(error):
            raise outage from error
        raise
