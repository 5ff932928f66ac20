"""The audit's working tables, in a temporary SQLite file, so that memory does not grow with the number of events.

Times are microseconds since 1970. A key is in its `short` form. `part` and `place` are a partition and an offset, whose
own names SQL reserves.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from itertools import chain
from typing import Any

from outbox.consumers.messages.envelope import text

SECOND = 1_000_000
_WHOLE_KEY = 64  # bytes. The statements that read keys from PostgreSQL have the same number.
_ROWS_PER_INSERT = 50  # a statement for each row takes nearly twice as long

_TABLES = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA cache_size = -32000;
PRAGMA temp_store = FILE;

-- `time` is when the event was recorded, or due.
CREATE TABLE sent (topic TEXT, id TEXT, stamp INT, part INT, place INT, key BLOB, time INT, sent_at INT);
CREATE TABLE pending (id TEXT PRIMARY KEY) WITHOUT ROWID;

-- Of one topic at a time. `stamp` is null if the message has none. If added partitions have moved its key, `moved_from`
-- is that header, and `old_count` the highest count of partitions in it. Otherwise they are null and 0.
CREATE TABLE messages (id TEXT, part INT, place INT, key BLOB, stamp INT, moved_from BLOB, old_count INT);
CREATE TABLE absent (id TEXT PRIMARY KEY, stamp INT, part INT, place INT, key BLOB, time INT, sent_at INT);
CREATE TABLE late (id TEXT PRIMARY KEY, stamp INT, part INT, place INT, key BLOB, time INT, overtaker TEXT, began INT);

CREATE TABLE passed (consumer TEXT, source TEXT, id TEXT, PRIMARY KEY (consumer, source, id)) WITHOUT ROWID;

-- Of one topic at a time: the offsets at which a consumer is known to be missing nothing, or nothing after a repair.
CREATE TABLE accounted (consumer TEXT, part INT, place INT, PRIMARY KEY (consumer, part, place)) WITHOUT ROWID;

-- `stamp` is its place in the original order. `sent_stamp` is that of its row in the sent table, if it has one.
CREATE TABLE resend (id TEXT PRIMARY KEY, topic TEXT, key BLOB, time INT, stamp INT, sent_stamp INT, new_stamp INT);
CREATE TABLE later (topic TEXT, id TEXT, stamp INT, key BLOB);
"""
_FORGET_MESSAGES = """
DROP INDEX IF EXISTS messages_by_id; DROP INDEX IF EXISTS messages_by_key;
DELETE FROM messages; DELETE FROM accounted"""


class Scratch:
    def __init__(self, page_rows: int) -> None:
        self._page_rows = page_rows
        self._connection = sqlite3.connect("")  # unlinked at once, so even a killed audit leaves nothing
        self._pager = self._connection.executescript(_TABLES)

    def close(self) -> None:
        self._connection.close()

    def forget_messages(self) -> None:
        self._pager.close()  # a topic that failed may have left it open, and no index could then be dropped
        self._connection.executescript(_FORGET_MESSAGES)

    def insert(self, table: str, rows: Sequence[Sequence[object]]) -> int:
        """Returns how many of the rows were new."""
        new = 0
        for start in range(0, len(rows), _ROWS_PER_INSERT):
            some = rows[start : start + _ROWS_PER_INSERT]
            places = ", ".join([f"({', '.join('?' * len(some[0]))})"] * len(some))
            new += self._connection.execute(f"INSERT OR IGNORE INTO {table} VALUES {places}", [*chain(*some)]).rowcount
        return new

    def many(self, statement: str, rows: Iterable[Sequence[object]]) -> int:
        return self._connection.executemany(statement, rows).rowcount

    def run(self, statement: str, **values: object) -> sqlite3.Cursor:
        return self._connection.execute(statement, values)

    def scalar(self, query: str, **values: object) -> Any:
        return self.run(query, **values).fetchall()[0][0]

    def pages(self, query: str, **values: object) -> Iterator[list[Any]]:
        """The rows of a query. Only one query can be paged at a time."""
        self._pager = self.run(query, **values)
        while rows := self._pager.fetchmany(self._page_rows):
            yield rows


def short(key: bytes | None) -> bytes | None:
    """A key can be large, so a long one is cut to its beginning and its digest, which is as good for comparing."""
    return key if key is None or len(key) <= _WHOLE_KEY else key[:_WHOLE_KEY] + sha256(key).digest()


def shown(key: bytes | None) -> str | None:
    return None if key is None else text(key[:_WHOLE_KEY]) + "..." * (len(key) > _WHOLE_KEY)
