"""A Session's `get_bind` may send reads to a replica, which could not see the handler's uncommitted writes."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, Engine, MetaData, Table, select, update
from sqlalchemy.orm import Session
from sqlalchemy.sql import visitors

from outbox.db.transactions import bind_while_flushing, write_bind

Bind = Engine | Connection

_ANY_TABLE = Table("any_table", MetaData())


class PrimaryFinder:
    """Stands in for a session's `get_bind`. `is_primary` says which binds belong to the handler's transaction.

    A statement that the session would send elsewhere goes to the primary if a flush of the same model or tables would.
    One for another database keeps the bind that the session chose.
    """

    def __init__(self, session: Session, is_primary: Callable[[Bind], bool]) -> None:
        self._session, self._own_get_bind, self._is_primary = session, session.get_bind, is_primary
        self.is_asking = False  # while our own questions to the session come back through here

    def __call__(self, *arguments: Any, **keywords: Any) -> Bind:
        chosen = self._own_get_bind(*arguments, **keywords)
        if self.is_asking or self._is_primary(chosen) or keywords.get("bind"):
            return chosen
        self.is_asking = True
        try:
            primary = self._for_writes(**dict(zip(("mapper", "clause"), arguments, strict=False)), **keywords)
        finally:
            self.is_asking = False
        return primary if primary is not None and self._is_primary(primary) else chosen

    def _for_writes(self, mapper: Any = None, clause: Any = None, **keywords: Any) -> Bind | None:
        session = self._session
        if mapper is not None:
            return bind_while_flushing(session, mapper=mapper, **keywords)
        if self._is_primary(self._own_get_bind(clause=select(_ANY_TABLE))):
            return None  # ordinary reads go to the primary, so this statement was sent elsewhere for another reason
        usual = bind_while_flushing(session, clause=update(_ANY_TABLE))
        tables = [each for each in visitors.iterate(clause) if isinstance(each, Table)]
        if any(bind_while_flushing(session, clause=update(table)) is not usual for table in tables):
            return None
        return write_bind(session)
