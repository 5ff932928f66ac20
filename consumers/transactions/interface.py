"""What the rest of the consumer needs from a handler's transaction, whichever library the handler writes with.

No name here belongs to SQLAlchemy, so an implementation on another ORM can give its own kind of session, or None. The
methods are plain ones: an asynchronous implementation runs them under a greenlet, as SQLAlchemy's `run_sync` does.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol


class HandlerTransaction(Protocol):
    """Its methods are called in the order in which they stand here, and all but `cut` on the handler's thread."""

    def claim(self, expression: str, values: Mapping[str, object], *, confidential: bool = False) -> str:
        """Begin the transaction by evaluating this SQL of type text, which has psycopg's named placeholders.

        To save round trips, the values may be written into the SQL, which the server can log. If they are
        `confidential`, they travel apart from it wherever the driver can do that.
        """

    def session(self) -> AbstractContextManager[Any]:
        """What the handler writes with. Leaving the block raises unless all of its work is ready to commit."""

    def commit(self) -> None:
        """Commit the claim together with the handler's work, or roll both back and raise."""

    def run_commit_listeners(self) -> list[BaseException]:
        """After `commit`, call the application's listeners that were kept waiting for it. Returns what they raised."""

    def abort(self) -> bool:
        """Roll back. Returns whether the connection had been lost."""

    def cut(self) -> None:
        """From any thread: break the connection, so that the transaction can never commit."""


class Transactions(Protocol):
    def begin(self) -> AbstractContextManager[HandlerTransaction]:
        """Leaving the block rolls back whatever was not committed."""
