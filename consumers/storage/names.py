"""The name under which a consumer's rows, group and idempotency keys are kept: the first that it had."""

from outbox.db.database import Rows
from outbox.errors import ConfigurationError

_STORED = "SELECT consumer FROM {schema}.consumer_names WHERE name = %(name)s"


class RemovedConsumer(ConfigurationError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"Consumer {name!r} has been removed, and does not run again. Take it out of the deployment, or give it a "
            "new name and a `start`. `outbox consumer log` shows who removed it."
        )


def stored_name(rows: Rows, name: str) -> str:
    found = rows(_STORED, name=name)
    return str(found[0][0]) if found else name
