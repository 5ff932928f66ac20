"""Tell a registry that is down from one that has answered."""

from traceback import walk_tb

from outbox.errors import OutboxError
from outbox.imports import is_instance


class RegistryUnavailableError(OutboxError):
    """The schema registry is down, or refuses our login. That is no event's fault, so a handler uses no attempt."""


def registry_outage(error: BaseException) -> RegistryUnavailableError | None:
    """The error to raise in place of one from confluent-kafka's registry client, unless it is a verdict on a schema."""
    if is_instance(error, "confluent_kafka.schema_registry.error", "SchemaRegistryError"):
        status, code = getattr(error, "http_status_code", 0), getattr(error, "error_code", None)
        # The registry gives every answer a code of its own. One without it came from a proxy in front.
        if status < 500 and status not in (401, 403, 408, 429) and code not in (None, -1):
            return None
        cause = f"HTTP {status}"
    elif _is_from_client(error):
        cause = type(error).__name__  # its text may have a URL with a password
    else:
        return None
    return RegistryUnavailableError(f"The schema registry is unavailable: {cause}. Check it, its URL and the login.")


def _is_from_client(error: BaseException) -> bool:
    """Judged by where it was raised, since the client lets out the errors of its HTTP, OAuth and JSON libraries."""
    owners = (frame.f_locals.get("self") for frame, _ in walk_tb(error.__traceback__))
    return any(is_instance(each, "confluent_kafka.schema_registry", "SchemaRegistryClient") for each in owners)
