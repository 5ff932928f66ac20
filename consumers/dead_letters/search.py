"""Find the events that have been set aside, by a consumer or by the relay, as one list."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, get_args
from uuid import UUID

from outbox.consumers.dead_letters.letters import Cause, DeadLetter, Selection, State, bookmark, letter_of
from outbox.consumers.messages.envelope import storable
from outbox.consumers.storage.store import Store
from outbox.errors import OutboxError

PAGE_BYTES = 8_000_000
MESSAGES = 5  # of each cause


class _Source(NamedTuple):
    letters: str  # a query, whose column `position` is what its rows are paged by
    start: str  # a position below all of its rows


_PARKED = _Source(
    """
    SELECT *, place AS position FROM {schema}.parked
    WHERE (%(consumer)s::text IS NULL OR consumer = %(consumer)s)
      AND (%(ids)s::text[] IS NULL OR event_id = ANY (%(ids)s::text[]))""",
    "0",
)
_HELD = _Source(
    """
    SELECT held.event_id, held.state, held.holds, held.error_class, held.error, held.held_at AS changed_at,
           held.size, held.topic, e.key, e.type, e.deadline, e.content_type, e.headers::text, e.payload,
           NULL::text AS consumer, NULL::text AS traceback, NULL::text AS frames_hash,
           held.event_id AS position
    FROM {schema}.held LEFT JOIN LATERAL (SELECT * FROM {schema}.events WHERE id = event_id OFFSET 0) AS e ON true
    WHERE %(uuids)s::uuid[] IS NULL OR event_id = ANY (%(uuids)s::uuid[])""",
    str(UUID(int=0)),
)

# Those of a source's `letters` that meet the selection.
# A cause's id is two hashes: the letter's `kind`, and the `stack` frames of its error. Neither covers the error's
# message, because that differs from event to event and can quote the payload. A consumer of schema version 2 stores no
# frames_hash, so the lines that name the last error's frames stand in for it.
# A search for an error looks at the classes and messages in the traceback, and not at its frames, its source code or
# Python's own wording. Those are much the same for all letters, so "file" or "transaction" would select every one.
# The CASE spares most lines the regular expressions, which are slow.
_FOUND = r"""
SELECT letters.*, kind, stack FROM letters, LATERAL (
    SELECT to_hex(hashtextextended(concat_ws(E'\n', consumer, topic, type, error_class), 0)) AS kind,
           CASE WHEN traceback IS NULL THEN '0' ELSE coalesce(frames_hash, (
               SELECT to_hex(hashtextextended(coalesce(string_agg(line, ''), ''), 0))
               FROM string_to_table(split_part(traceback, 'Traceback (most recent call last):', -1), E'\n') AS line
               WHERE starts_with(ltrim(line, ' |'), 'File "')
           )) END AS stack
) AS hashes
WHERE state = %(state)s
  AND (%(topic)s::text IS NULL OR topic = %(topic)s)
  AND (%(type)s::text IS NULL OR type = %(type)s)
  AND (%(key)s::bytea IS NULL OR key = %(key)s)
  AND (%(key_sha256)s::bytea IS NULL OR sha256(key) = %(key_sha256)s)
  AND (%(since)s::timestamptz IS NULL OR changed_at >= %(since)s)
  AND (%(until)s::timestamptz IS NULL OR changed_at <= %(until)s)
  AND (%(cause)s::text IS NULL
       OR CASE WHEN kind = split_part(%(cause)s, '-', 1) THEN stack = split_part(%(cause)s, '-', 2) END)
  AND (%(error_class)s::text IS NULL OR strpos(lower(error_class), lower(%(error_class)s)) > 0)
  AND (%(error)s::text IS NULL
       OR strpos(lower(concat(error_class, ': ', error)), lower(%(error)s)) > 0
       OR strpos(lower(traceback), lower(%(error)s)) > 0 AND EXISTS (
           SELECT FROM string_to_table(traceback, E'\n') AS line
           WHERE CASE WHEN starts_with(line, ' ') AND NOT starts_with(ltrim(line), '|') THEN false
           WHEN strpos(lower(line), lower(%(error)s)) > 0 THEN
               strpos(lower(regexp_replace(regexp_replace(line, '^ +\| ', ''), %(not_an_error)s, '')),
                      lower(%(error)s)) > 0
           END
       ))"""
# What to leave out of a traceback's line, once the margin of an exception group, which ends in a bar, is gone.
_NOT_AN_ERROR = r"""(?x) ^ (
    [ +-] .*                        # a frame, its source code, or a rule between a group's errors
    | (Exception\ Group\ )? Traceback\ \(most\ recent\ call\ last\):
    | During\ handling\ of\ the\ above\ exception .* | The\ above\ exception\ was\ the\ direct\ cause .*
    | outbox (\.\w+)* \.            # the module of one of our own errors
)"""

# What can be asked of the letters that are `found`.
_COUNT = "SELECT count(*) FROM found"
_PAGE = """
SELECT * FROM (
    SELECT *, sum(size) OVER (ORDER BY position) - size AS bytes_before
    FROM (SELECT * FROM found WHERE position > %(after)s ORDER BY position LIMIT %(limit)s) AS page
) AS measured
WHERE bytes_before < %(bytes)s ORDER BY position"""
# A position can be a uuid, for which there is no min(). There is one for arrays of any type.
_CAUSES = """
SELECT * FROM (
    SELECT cause, sum(letters)::bigint AS letters, (min(first))[1] AS first, min(first_at) AS first_at,
           max(last_at) AS last_at, count(*) AS distinct_messages,
           (array_agg(error ORDER BY letters DESC, first))[:%(messages)s] AS messages,
           (array_agg(letters ORDER BY letters DESC, first))[:%(messages)s] AS message_counts
    FROM (
        SELECT kind || '-' || stack AS cause, error, count(*) AS letters, min(ARRAY[position]) AS first,
               min(changed_at) AS first_at, max(changed_at) AS last_at
        FROM found GROUP BY cause, error
    ) AS by_message
    GROUP BY cause ORDER BY 2 DESC, cause LIMIT %(limit)s
) AS causes, LATERAL (SELECT * FROM found WHERE position = causes.first LIMIT 1) AS example"""
_LIMIT_TIME = "SELECT set_config('statement_timeout', %(limit)s, true)"


class Search:
    """`seconds` is the longest that any of its statements may run."""

    def __init__(self, store: Store, state: State, selection: Selection, *, seconds: int | None = None) -> None:
        if unknown := selection.keys() - Selection.__annotations__:
            raise OutboxError(f"Cannot select by {min(unknown)}. Use {', '.join(Selection.__annotations__)}.")
        if state not in get_args(State):
            raise OutboxError(f"There is no state {state!r}. Use one of {', '.join(get_args(State))}.")
        self._store, self._seconds = store, seconds
        self._sources = [_PARKED] * (not selection.get("relay")) + [_HELD] * (selection.get("consumer") is None)
        given, key = selection.get("ids"), selection.get("key")
        ids = None if given is None else [str(each) for each in ([given] if isinstance(given, str | UUID) else given)]
        names = ("consumer", "topic", "type", "error", "error_class", "cause")
        texts: dict[str, Any] = {name: selection.get(name) for name in names}
        self._values = {name: value and store.text(value, 1 << 20) for name, value in texts.items()} | {
            "state": state,
            "not_an_error": _NOT_AN_ERROR,
            "key": key if key is None or isinstance(key, bytes) else str(key).encode(errors="replace"),
            "key_sha256": selection.get("key_sha256"),
            "since": _instant("since", selection.get("since")),
            "until": _instant("until", selection.get("until")),
            "ids": ids and [*(storable(each.encode(errors="replace")) for each in ids), *filter(_is_digest, ids)],
            "uuids": ids and list(filter(_is_uuid, ids)),
        }

    def count(self) -> int:
        return sum(self._rows(_COUNT, source)[0][0] for source in self._sources)

    def pages(self, size: int = 500, after: str | None = None) -> Iterator[list[DeadLetter]]:
        """Each key's oldest first. An event that fails again meanwhile keeps its place, so it does not come twice.

        `after` is the `bookmark` of a letter that an earlier search gave.
        """
        for source, start in self._starts(after):
            while rows := self._rows(_PAGE, source, after=start, limit=size, bytes=PAGE_BYTES):
                page = [letter_of(row) for row in rows]
                start = bookmark(page[-1])
                yield page

    def causes(self, limit: int) -> list[Cause]:
        """The commonest first."""
        rows = [row for source in self._sources for row in self._rows(_CAUSES, source, limit=limit, messages=MESSAGES)]
        rows.sort(key=lambda row: (-row.letters, row.cause))
        return list(map(_cause, rows[:limit]))

    def _starts(self, after: str | None) -> list[tuple[_Source, str]]:
        if after is None or re.fullmatch(r"[0-9]{1,18}", after):
            return [(source, after if after and source is _PARKED else source.start) for source in self._sources]
        if _is_uuid(after):
            return [(_HELD, after)] * (_HELD in self._sources)
        raise OutboxError("That is not a place in the list. Start again from the first page.")

    def _rows(self, query: str, source: _Source, **values: object) -> list[Any]:
        """NOT MATERIALIZED lets the planner treat the three queries as one, and so use the tables' indexes."""
        statement = f"WITH letters AS NOT MATERIALIZED ({source.letters}), found AS NOT MATERIALIZED ({_FOUND}) {query}"
        with self._store.transaction() as connection:
            if self._seconds:
                self._store.run(connection, _LIMIT_TIME, limit=f"{self._seconds}s")
            return self._store.run(connection, statement, **self._values, **values)


def stored_id(letter: DeadLetter) -> str:
    """Selects the letter as its `id` does, and is short and printable even if that is not."""
    return str(letter._row.event_id)


def _cause(row: Any) -> Cause:
    messages = tuple(zip(row.messages, row.message_counts, strict=True))
    return Cause(row.cause, row.letters, row.first_at, row.last_at, letter_of(row), messages, row.distinct_messages)


def _instant(name: str, given: object) -> datetime | None:
    if isinstance(given, timedelta):
        return datetime.now(UTC) - min(given, timedelta(days=36_500))
    if given is None or (isinstance(given, datetime) and given.utcoffset() is not None):
        return given
    raise OutboxError(f"{name} must be a timedelta, or a datetime with a time zone.")


def _is_digest(name: str) -> bool:
    return name.startswith("#") and name[1:].isascii() and name[1:].isalnum()


def _is_uuid(name: str) -> bool:
    try:
        return str(UUID(name)) == name.lower()
    except ValueError:
        return False
