"""Avro, Protobuf and JSON Schema codecs in Confluent's wire format, on confluent-kafka's serializers.

A `registry` makes the codecs, and fetches their schemas' ids through its `clients`. `base` is what the formats share.
"""

from outbox.schema_registry.outages import RegistryUnavailableError
from outbox.schema_registry.registry import Registry

__all__ = ["Registry", "RegistryUnavailableError"]
