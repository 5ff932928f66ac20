"""A short-lived connection to the outbox tables, for an operator's tool."""

from typing import Any, Self

from psycopg.rows import namedtuple_row

from outbox import migrations
from outbox.db import database
from outbox.settings import Settings


class Tables:
    """Each statement commits by itself, unless it is inside `connection.transaction()`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.connection = database.connect(settings, autocommit=True)
        try:
            migrations.check(lambda query: self.connection.execute(query).fetchall()[0][0], settings)
        except BaseException:
            self.connection.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    def rows(self, statement: str, /, **values: object) -> list[Any]:
        cursor = self.connection.cursor(row_factory=namedtuple_row).execute(self.settings.qualify(statement), values)
        return cursor.fetchall() if cursor.description else []
