"""Tell from the text of SQL what it would do, before it is sent."""

import re
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

_ORDINARY = re.compile(r"\s*(?:SELECT|INSERT|UPDATE|DELETE|WITH)\b", re.IGNORECASE)
# Where neither a semicolon nor a word starts a statement: comments, strings and quoted names. To PostgreSQL, all that
# is not ASCII is a letter. Each branch begins with a fixed character, so the search skips quickly to the next.
_INERT = re.compile(
    r"""--[^\n\r]* | /(?P<comment>\*) | "[^"]*"
    | '(?<=[Ee]')(?<![\w$\x80-\U0010ffff].')(?:[^'\\]++|\\.|'\s*+')*+' | '[^']*'
    | \$(?<![\w$\x80-\U0010ffff]\$)(?P<tag>[\w\x80-\U0010ffff]*+)\$.*?\$(?P=tag)\$""",
    re.DOTALL | re.VERBOSE,
)
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_FUNCTION_BODY = re.compile(r"\bBEGIN\s+ATOMIC\b(?:.*?;)??\s*END\b", re.IGNORECASE | re.DOTALL)
# In a transaction that an error has aborted, each of these is a ROLLBACK.
_ENDING = re.compile(
    r";\s*(?:COMMIT|END|ABORT|PREPARE\s+TRANSACTION|ROLLBACK(?!\s+(?:(?:WORK|TRANSACTION)\s+)?TO\b))\b", re.IGNORECASE
)

_PLAIN_WRITE = re.compile(r"\s*(?:INSERT|UPDATE|DELETE)\b", re.IGNORECASE)
_QUERY = re.compile(r"[\s(]*(?:SELECT|WITH|VALUES|TABLE|SHOW|DECLARE|FETCH|MOVE|CLOSE|EXPLAIN|COPY\b.*\bTO)\b", re.S)
_SETTING = re.compile(r"\s*(?:SET|RESET|LOCK|LISTEN|UNLISTEN|PREPARE|DEALLOCATE|DISCARD|ANALYZE|VACUUM)\b")
_CONTROL = re.compile(r"\s*(?:BEGIN|START|COMMIT|END|ROLLBACK|ABORT|SAVEPOINT|RELEASE)\b")
# A query can write through a WITH clause, SELECT INTO, EXPLAIN ANALYZE, or one of a few of PostgreSQL's functions.
_WRITE_IN_QUERY = re.compile(
    r"""\bINTO\b | [()]\s*(?:UPDATE|DELETE)\s | \b(?:ANALYZE|VERBOSE)\s+(?:UPDATE|DELETE|CREATE|EXECUTE)\b
    | \b(?:PG_NOTIFY|SETVAL|LO_(?:CREATE?|FROM_BYTEA|IMPORT|PUT|UNLINK)|LOWRITE)\s*\(""",
    re.VERBOSE,
)
_STATE_IN_QUERY = re.compile(r"\bFOR\s+(?:UPDATE|SHARE|KEY|NO)\b|\bSET_CONFIG\b|ADVISORY_XACT_LOCK|^\s*DECLARE\b")
_CALL = re.compile(r"([\w$]+)\s*\(")
_QUOTED_CALL = re.compile(r'"([^"]+)"\s*\(')
_ANY_VOLATILE = """
SELECT EXISTS (
    SELECT FROM pg_catalog.pg_proc
    WHERE proname IN ({names}) AND provolatile = 'v' AND pronamespace <> 'pg_catalog'::regnamespace
)"""


class Effect(IntEnum):
    """What SQL leaves in its transaction. Of several statements, the greatest counts."""

    NONE = 0
    STATE = 1  # a lock, a setting or a cursor
    CONTROL = 2  # it begins or ends a transaction or a savepoint
    WRITE = 3


def effect_of(sql: str) -> Effect:
    """A statement of an unknown kind counts as a write. For functions that write, see `calls_volatile`."""
    if is_plain_write(sql):
        return Effect.WRITE
    return max(map(_effect_of_one, " ".join(_between_inert(sql)).upper().split(";")))


def is_plain_write(sql: str) -> bool:
    return bool(_PLAIN_WRITE.match(sql))


def _effect_of_one(statement: str) -> Effect:
    if _QUERY.match(statement):
        if _WRITE_IN_QUERY.search(statement):
            return Effect.WRITE
        return Effect.STATE if _STATE_IN_QUERY.search(statement) else Effect.NONE
    if _SETTING.match(statement):
        return Effect.STATE
    if _CONTROL.match(statement):
        return Effect.CONTROL
    return Effect.WRITE if statement.strip() else Effect.NONE


def calls_volatile(sql: str, ask: Callable[[str], Any]) -> bool:
    """Whether it calls a VOLATILE function of the application's, which is the only kind that PostgreSQL lets write.

    `ask` runs a query and returns its one value. It is called only if the SQL has a name before a parenthesis.
    """
    names = {*_CALL.findall(" ".join(_between_inert(sql)).lower()), *_QUOTED_CALL.findall(sql)}
    if not all(re.fullmatch(r"\w+", name, re.ASCII) for name in names):  # only these are safe to put between quotes
        return True
    return bool(names and ask(_ANY_VOLATILE.format(names=", ".join(f"'{name}'" for name in names))))


def ends_transaction(sql: str) -> bool:
    if ";" not in sql and _ORDINARY.match(sql):  # nearly every statement, so it is worth a short cut
        return False
    return bool(_ENDING.search(";" + _FUNCTION_BODY.sub(" ", " ".join(_between_inert(sql)))))


def _between_inert(sql: str) -> Iterator[str]:
    start = 0
    while inert := _INERT.search(sql, start):
        yield sql[start : inert.start()]
        start = _comment_end(sql, inert.start()) if inert["comment"] else inert.end()
    yield sql[start:]


def _comment_end(sql: str, start: int) -> int:
    """PostgreSQL lets a /* comment */ contain others, so the first */ may not end it."""
    depth = 0
    for edge in _COMMENT_EDGE.finditer(sql, start):
        depth += 1 if edge[0] == "/*" else -1
        if not depth:
            return edge.end()
    return len(sql)
