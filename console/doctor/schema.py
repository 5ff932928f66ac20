"""Compare the schema with the SQL files, which are its one description."""

import re
import shlex
from typing import Any

from outbox.console.doctor.findings import Finding, Findings, Unchecked, failure, ok, warning
from outbox.console.doctor.installation import Installation
from outbox.errors import SchemaError
from outbox.migrations import catalog, check

_RELATION = r"^CREATE (?:OR REPLACE )?(UNLOGGED )?(TABLE|VIEW|SEQUENCE|INDEX) (?:\{schema\}\.)?(\w+).*?;$"
_FUNCTION = r"^CREATE FUNCTION \{schema\}\.(\w+)"
_TRIGGER = r"^CREATE (?:CONSTRAINT )?TRIGGER (\w+) [\w ]+ ON \{schema\}\.(\w+).*?;$"

# These read the system catalog, which answers even a role that may not use the schema.
_RELATIONS = """
SELECT relname AS name, relpersistence = 'u' AS is_unlogged FROM pg_class
WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = %(schema)s)"""
_FUNCTIONS = """
SELECT proname AS name, prosrc AS body FROM pg_proc
WHERE pronamespace = (SELECT oid FROM pg_namespace WHERE nspname = %(schema)s)"""
_TRIGGERS = """
SELECT tgname AS name, relname AS table, tgenabled AS state, tginitdeferred AS is_deferred,
       tgtype & 2 > 0 AS is_before, tgtype & 8 > 0 AS is_on_delete
FROM pg_trigger JOIN pg_class ON pg_class.oid = tgrelid
WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = %(schema)s)"""

_WITHOUT = {
    "stamp_at_commit": "events are stored and never sent",
    "withdraw_at_commit": "an event that its own transaction cancels is still sent",
    "end_at_commit": "handlers' durations are not recorded",
    "advance_places": "parked events can run out of order after a move to another server",
    "erase_on_parking": "an erased event can be stored again, and handled",
    "erase_last_error": "a running call can store an erased event's error text again",
    "erase_progress": "a running call can store an erased event's progress message again",
    "inherit_erasures": "a new consumer can handle erased events",
}
_AFTERWARDS = {"stamp_at_commit": " Then `outbox audit --repair` sends what was recorded meanwhile."}


def version(installation: Installation) -> Findings:
    found = relations(installation)
    try:
        check(installation.database.scalar if "migrations" in found else lambda _: False, installation.settings)
    except SchemaError as error:
        problem = str(error).removesuffix(" Run `outbox migrate`.")
        command = shlex.join(["outbox", "migrate", "--schema", installation.settings.schema])
        yield failure(problem, "Migrate it, unless the database or the schema setting is wrong.", command)
        return
    yield from _faulty_relations(installation, found)
    yield from _faulty_functions(installation)
    yield ok(f'The schema "{installation.settings.schema}" has all of version {catalog.newest()}.')


def _faulty_relations(installation: Installation, found: dict[str, Any]) -> Findings:
    # The latest definition of each, in the order of the first, so that the fixes can be run from the top.
    for name, made in {each[3]: each for each in _definitions(_RELATION)}.items():
        unlogged, kind = bool(made[1]), made[2].lower()
        if name not in found:
            fix = "Restore it from a backup, or make it empty." if kind in ("table", "sequence") else "Make it again."
            changes = [each[0] for each in _definitions(rf"^ALTER TABLE \{{schema\}}\.{name}\s+(?!ENABLE).*?;$")]
            yield failure(
                f"The {kind} {name} is missing.", fix, installation.settings.qualify("\n".join([made[0], *changes]))
            )
        elif kind == "table" and found[name].is_unlogged != unlogged:
            yield _wrongly_logged(installation, name, unlogged)


def _faulty_functions(installation: Installation) -> Findings:
    found = {
        (row.name, row.body) for row in installation.database.rows(_FUNCTIONS, schema=installation.settings.schema)
    }
    names = {name for name, _ in found}
    are_newer = (
        installation.database.scalar(installation.settings.qualify(catalog.FUNCTIONS_VERSION)) > catalog.newest()
    )
    for name in dict.fromkeys(each[1] for each in _definitions(_FUNCTION) if each[1] in catalog.functions()):
        text = installation.settings.qualify(catalog.functions()[name])
        create = text[text.index("CREATE OR REPLACE") :].rstrip()
        if name not in names and are_newer:  # this release's text would be a step back
            yield failure(f"The function {name} is missing.", "Run the doctor of the release that migrated the schema.")
        elif name not in names:
            # Everybody may call a new function, so one that was not public must not come back without its REVOKE.
            revokes = _definitions(rf"^REVOKE ALL ON FUNCTION \{{schema\}}\.{name}\(.*?;$")
            command = "\n".join([create, *(installation.settings.qualify(each[0]) for each in revokes)])
            yield failure(f"The function {name} is missing.", "Make it again.", command)
        elif not are_newer and (name, create[create.index("$$") + 2 : create.rindex("$$")]) not in found:
            yield warning(f"The function {name} differs from this release's.", "Put it back, as its owner.", create)


def relations(installation: Installation) -> dict[str, Any]:
    return {row.name: row for row in installation.database.rows(_RELATIONS, schema=installation.settings.schema)}


def require(installation: Installation) -> None:
    if "migrations" not in relations(installation):
        raise Unchecked("The schema is not installed")


def _wrongly_logged(installation: Installation, table: str, should_be_unlogged: bool) -> Finding:
    problem = "is logged, so a relay can miss a crash" if should_be_unlogged else "is unlogged, so a crash empties it"
    command = f"ALTER TABLE {{schema}}.{table} SET {'UNLOGGED' if should_be_unlogged else 'LOGGED'};"
    return failure(f"The table {table} {problem}.", "Change it back.", installation.settings.qualify(command))


def triggers(installation: Installation) -> Findings:
    require(installation)
    found = {
        (row.name, row.table): row for row in installation.database.rows(_TRIGGERS, schema=installation.settings.schema)
    }
    expected = _definitions(_TRIGGER)
    for made in expected:
        name, table = made[1], made[2]
        if fault := _trigger_fault(found.get((name, table)), name, table, made[0]):
            problem, *commands = fault
            fix = f"Run this as the table's owner.{_AFTERWARDS.get(name, '')}"
            yield failure(f"{name} on {table} {problem}.", fix, *map(installation.settings.qualify, commands))
    yield ok(f"All {len(expected)} are in force.")


def _trigger_fault(it: Any, name: str, table: str, create: str) -> list[str]:
    """The problem, and then the statements that mend it."""
    harm = _WITHOUT.get(name, "it does not run")
    always = bool(_definitions(f"ENABLE ALWAYS TRIGGER {name};"))
    enable = f"ALTER TABLE {{schema}}.{table} ENABLE {'ALWAYS ' * always}TRIGGER {name};"
    if it is None:
        return [f"is missing: {harm}", f"BEGIN;\n{create}\n{enable}\nCOMMIT;"]
    is_deferred, is_before, is_on_delete = (words in create for words in ("INITIALLY DEFERRED", " BEFORE ", " DELETE "))
    if (it.is_deferred, it.is_before, it.is_on_delete) != (is_deferred, is_before, is_on_delete):
        when = "before the insert" if is_before else "after a delete" if is_on_delete else "at COMMIT"
        drop = f"DROP TRIGGER {name} ON {{schema}}.{table};"
        return [f"does not run {when}, as it must", f"BEGIN;\n{drop}\n{create}\n{enable}\nCOMMIT;"]
    if it.state in ("D", "R"):
        return [f"is {'disabled' if it.state == 'D' else 'enabled only for replicas'}: {harm}", enable]
    if always and it.state != "A":
        return [f"is not ENABLE ALWAYS: under session_replication_role = replica, {harm}", enable]
    return []


def _definitions(pattern: str) -> list[re.Match[str]]:
    return list(re.finditer(pattern, "\n".join(each.body for each in catalog.migrations()), re.MULTILINE | re.DOTALL))
