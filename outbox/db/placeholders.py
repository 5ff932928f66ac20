"""Our SQL is written with psycopg's named placeholders. asyncpg and libpq take numbered ones."""

import re
from functools import lru_cache


@lru_cache(256)
def numbered(statement: str) -> tuple[str, tuple[str, ...]]:
    """The statement with $1, $2 and so on, and the names that those stand for."""
    names = tuple(dict.fromkeys(re.findall(r"%\((\w+)\)s", statement)))
    return statement % {name: f"${number}" for number, name in enumerate(names, 1)}, names
