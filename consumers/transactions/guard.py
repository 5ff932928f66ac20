"""Keep a handler inside the claim's transaction, from the driver's side.

PostgreSQL cannot refuse a ROLLBACK, and the next transaction would be free to commit without the claim. So while a
handler has the connection, its cursors send nothing that would end the transaction, and nothing at all once it has
ended. The server is told nothing of this, so a pooler has nothing to pass on.

It is a guard against mistakes. Code that is set on committing can always open another connection.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache, wraps
from typing import Any, NoReturn

from psycopg.pq import TransactionStatus

from outbox.errors import TransactionError

_REFUSAL = "The handler ended its transaction, or tried to. Use session.commit() or session.rollback()."
_SENDING = ("execute", "executemany", "callproc", "stream", "copy", "copy_expert", "copy_from", "copy_to")

_ORDINARY = re.compile(r"\s*(?:SELECT|INSERT|UPDATE|DELETE|WITH)\b", re.IGNORECASE)
# Where neither a semicolon nor a word starts a statement: comments, strings and quoted names. To PostgreSQL, all that
# is not ASCII is a letter. Each branch begins with a fixed character, so the search skips quickly to the next.
_INERT = re.compile(
    r"""--[^\n\r]* | /(?P<comment>\*) | "[^"]*"
    | '(?<=[Ee]')(?<![\w$\x80-\U0010ffff].')(?:[^'\\]++|\\.|'\s*+')*+' | '[^']*'
    | \$(?<![\w$\x80-\U0010ffff]\$)(?P<tag>[\w\x80-\U0010ffff]*+)\$.*?\$(?P=tag)\$""",
    re.DOTALL | re.VERBOSE,
)
_COMMENT_MARK = re.compile(r"/\*|\*/")
_FUNCTION_BODY = re.compile(r"\bBEGIN\s+ATOMIC\b(?:.*?;)??\s*END\b", re.IGNORECASE | re.DOTALL)
# In a transaction that an error has aborted, each of these is a ROLLBACK.
_ENDING = re.compile(
    r";\s*(?:COMMIT|END|ABORT|PREPARE\s+TRANSACTION|ROLLBACK(?!\s+(?:(?:WORK|TRANSACTION)\s+)?TO\b))\b", re.IGNORECASE
)


class TransactionGuard:
    """It stands from its making until `remove`, which must come before the pool has the connection again."""

    def __init__(self, driver: Any) -> None:
        self._driver, self._own_factory = driver, driver.cursor_factory
        self._is_shut = False  # for good, so that a handler gains nothing by swallowing the refusal
        with closing(driver.cursor()) as usual:
            driver.cursor_factory = self.around(usual.__class__)
        # psycopg2's connection takes no attributes. There the guard stops a commit, and a rollback shuts the guard.
        self._attributes: dict[str, Any] = getattr(driver, "__dict__", {})
        self._attributes.update(commit=self.refuse, rollback=self.refuse)

    def remove(self) -> None:
        """Cursors that the handler has kept stay shut, since the connection will be somebody else's."""
        self._is_shut = True
        self._driver.cursor_factory = self._own_factory
        del self._attributes["commit"], self._attributes["rollback"]

    @property
    def is_shut(self) -> bool:
        return self._is_shut or self._driver.info.transaction_status == TransactionStatus.IDLE

    def check(self, sql: str) -> None:
        if self.is_shut or ends_transaction(sql):
            self.refuse()

    def around(self, kind: type) -> Callable[..., Any]:
        """A factory of cursors of that class. They are no proxies, because the drivers' helpers insist on real ones."""

        def make(*arguments: Any, **keywords: Any) -> Any:
            cursor = _guarded(kind)(*arguments, **keywords)
            cursor.outbox_guard = self
            return cursor

        return make

    def refuse(self) -> NoReturn:
        self._is_shut = True
        raise TransactionError(_REFUSAL)


def ends_transaction(sql: str) -> bool:
    if ";" not in sql and _ORDINARY.match(sql):  # which spares nearly every statement the reading
        return False
    return bool(_ENDING.search(";" + _FUNCTION_BODY.sub(" ", " ".join(_between_inert(sql)))))


def _between_inert(sql: str) -> Iterator[str]:
    start = 0
    while inert := _INERT.search(sql, start):
        yield sql[start : inert.start()]
        start = _comment_end(sql, inert.start()) if inert["comment"] else inert.end()
    yield sql[start:]


def _comment_end(sql: str, start: int) -> int:
    """Comments nest."""
    depth = 0
    for mark in _COMMENT_MARK.finditer(sql, start):
        depth += 1 if mark[0] == "/*" else -1
        if not depth:
            return mark.end()
    return len(sql)


@cache
def _guarded(kind: type) -> type:
    methods = {name: _checked(getattr(kind, name)) for name in _SENDING if hasattr(kind, name)}
    return type(kind.__name__, (kind,), methods)


def _checked(send: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(send)
    def checked(cursor: Any, *arguments: Any, **keywords: Any) -> Any:
        cursor.outbox_guard.check(_text(arguments[0] if arguments else keywords.get("query"), cursor))
        return send(cursor, *arguments, **keywords)

    return checked


def _text(query: Any, cursor: Any) -> str:
    if isinstance(query, str):
        return query
    if isinstance(query, bytes):
        return query.decode("latin-1")
    if hasattr(query, "as_string"):
        return str(query.as_string(cursor))
    return " ".join(getattr(query, "strings", ()))  # a template string, from Python 3.14
