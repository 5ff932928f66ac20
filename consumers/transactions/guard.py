"""Keep a handler inside the claim's transaction, from the driver's side.

PostgreSQL cannot refuse a ROLLBACK, and the next transaction would be free to commit without the claim. So while a
handler has the connection, its cursors send nothing that would end the transaction, and nothing at all once it has
ended. The server is told nothing of this, so a pooler has nothing to pass on.

It guards against mistakes, and not against code that is set on getting around it.
"""

from collections.abc import Callable
from contextlib import closing
from functools import cache, wraps
from typing import Any, NoReturn

from psycopg.pq import TransactionStatus

from outbox.consumers.transactions.checkout import status_of
from outbox.consumers.transactions.sql_text import ends_transaction
from outbox.errors import TransactionError

_REFUSAL = "The handler ended its transaction, or tried to. Use session.commit() or session.rollback()."
HIDDEN_ERROR = "The handler hid an SQL error, or ended its transaction. Let the error be raised."
_SENDING = ("execute", "executemany", "callproc", "stream", "copy", "copy_expert", "copy_from", "copy_to")


class TransactionGuard:
    """It stands from its making until `remove`, which must come before the pool has the connection again.

    `observer` is told of each cursor and its SQL, just before that is sent. `refusal` is the usual error's text.
    """

    def __init__(self, driver: Any, refusal: str = _REFUSAL) -> None:
        self._driver, self._own_factory, self._refusal = driver, driver.cursor_factory, refusal
        self._reason: str | None = None  # once set it stays, so that a handler gains nothing by swallowing the refusal
        self.observer: Callable[[Any, str], None] | None = None
        usual = driver.cursor_factory
        if not isinstance(usual, type):  # psycopg2 has None here, and the application may have put a function
            with closing(driver.cursor()) as cursor:
                usual = cursor.__class__
        driver.cursor_factory = self.around(usual)
        # psycopg2's connection takes no attributes, so its two methods cannot be replaced. There the server refuses
        # the commit (see `commands`), and `is_shut` notices that the transaction has ended.
        self._attributes: dict[str, Any] = getattr(driver, "__dict__", {})
        self._attributes.update(commit=self.refuse, rollback=self.refuse)

    def remove(self) -> None:
        """Cursors that the handler has kept stay shut, since the connection will be somebody else's."""
        self.shut()
        self._driver.cursor_factory = self._own_factory
        del self._attributes["commit"], self._attributes["rollback"]

    @property
    def is_shut(self) -> bool:
        return self._reason is not None or status_of(self._driver) == TransactionStatus.IDLE

    def check(self, cursor: Any, sql: str) -> None:
        if self.is_shut or ends_transaction(sql):
            self.refuse()
        if self.observer:
            self.observer(cursor, sql)

    def around(self, kind: type) -> Callable[..., Any]:
        """A factory of cursors of that class. They are no proxies, because the drivers' helpers insist on real ones."""

        def make(*arguments: Any, **keywords: Any) -> Any:
            cursor = _guarded(kind)(*arguments, **keywords)
            cursor.outbox_guard = self
            return cursor

        return make

    def shut(self, reason: str | None = None) -> None:
        """Fail the attempt: every later statement, and the commit, is refused with the first reason given."""
        self._reason = self._reason or reason or self._refusal

    def refuse(self, reason: str | None = None) -> NoReturn:
        self.shut(reason)
        raise TransactionError(self._reason)


@cache
def _guarded(kind: type) -> type:
    methods = {name: _checked(getattr(kind, name)) for name in _SENDING if hasattr(kind, name)}
    return type(kind.__name__, (kind,), methods)


def _checked(send: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(send)
    def checked(cursor: Any, *arguments: Any, **keywords: Any) -> Any:
        cursor.outbox_guard.check(cursor, text_of(arguments[0] if arguments else keywords.get("query"), cursor))
        return send(cursor, *arguments, **keywords)

    return checked


def text_of(query: Any, cursor: Any) -> str:
    if isinstance(query, str):
        return query
    if isinstance(query, bytes):
        return query.decode("latin-1")
    if hasattr(query, "as_string"):
        return str(query.as_string(cursor))
    return " ".join(getattr(query, "strings", ()))  # a template string, from Python 3.14
