"""What this release's schema is made of, and how to tell how much of it a database has.

The numbered files make the tables. Each is applied once, and never changes after its release. The folder `functions`
has the current text of every function, which is installed over the older text once the tables are at this release's
newest version. So a change to a function needs a new version, even if its numbered file has only a comment.
"""

from functools import cache
from importlib.resources import files
from typing import NamedTuple

LAST_WITH_OWN_FUNCTIONS = 2  # the files up to this one were released with the text of their functions in them

# Test suites empty every table, and a schema-only dump has no rows. So the catalog shows the version too: the first two
# by a function that each made, and later ones by the text of tables_version(), which any role may read there.
TABLES_VERSION = """\
SELECT greatest(
    (SELECT max(version) FROM {schema}.migrations),
    (SELECT substring(prosrc FROM '[0-9]+')::integer FROM pg_catalog.pg_proc
     WHERE oid = to_regprocedure('{schema}.tables_version()')),
    CASE WHEN to_regprocedure('{schema}.stamp_event()') IS NULL THEN 0
         WHEN to_regprocedure('{schema}.record(text, anycompatible, text, text, jsonb, interval, timestamptz, '
                              'interval, timestamptz, text, boolean, text, integer)') IS NULL THEN 1
         ELSE 2 END
)"""
# The newest version of the release whose functions are installed. It is below that of the tables if an upgrade was
# interrupted, or was pinned to a version before its release's newest.
FUNCTIONS_VERSION = """\
SELECT coalesce(max(substring(prosrc FROM '[0-9]+')::integer), 0) FROM pg_catalog.pg_proc
WHERE oid = to_regprocedure('{schema}.functions_version()')"""


class Migration(NamedTuple):
    version: int
    name: str
    body: str


@cache
def migrations() -> list[Migration]:
    return [Migration(int(name[:4]), name, text) for name, text in _read(".").items()]


@cache
def functions() -> dict[str, str]:
    """The text of each, by name."""
    return _read("functions")


def newest() -> int:
    return migrations()[-1].version


def _read(folder: str) -> dict[str, str]:
    found = {file.name: file for file in files(__package__).joinpath(folder).iterdir() if file.name.endswith(".sql")}
    return {name.removesuffix(".sql"): found[name].read_text(encoding="utf-8") for name in sorted(found)}
