"""Every error that the package raises. Each message names the cause and the fix."""

from contextlib import suppress

from outbox.imports import is_instance


class OutboxError(Exception):
    """The root of the package's errors."""


class InvalidEventError(OutboxError, ValueError):
    """An event was refused before any SQL ran, so the caller's transaction is still usable."""


class UnknownEventError(OutboxError, LookupError):
    """No event has that id, as far as this transaction can see."""


class TransactionError(OutboxError):
    """The session or connection cannot tie the work to one transaction."""


class SchemaError(OutboxError):
    """The outbox tables are missing, or older than this release needs."""


class ConfigurationError(OutboxError):
    """A setting or a handler's registration is wrong."""


def sqlstate(error: BaseException) -> str:
    """The code of an error from PostgreSQL, through any driver, or else an empty string."""
    cause = getattr(error, "orig", None) if is_instance(error, "sqlalchemy.exc", "StatementError") else error
    if is_instance(error, "django.db.utils", "Error"):
        cause = error.__cause__
    with suppress(Exception):  # an application's error may have a __getattr__ that raises anything
        return str(getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None) or "")
    return ""
