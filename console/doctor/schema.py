"""Compare the schema with the migrations, which are its one description."""

import re
import shlex
from typing import Any

from outbox.console.doctor.case import Installation
from outbox.console.doctor.findings import Finding, Findings, Unchecked, failure, ok
from outbox.errors import SchemaError
from outbox.migrations.runner import available, check

# A function's body has semicolons of its own, and the function must not come back without its REVOKE.
_OBJECT = (
    r"^CREATE (?:OR REPLACE )?(?P<unlogged>UNLOGGED )?(?P<kind>TABLE|VIEW|SEQUENCE|INDEX|(?P<function>FUNCTION)) "
    r"(?:\{schema\}\.)?(?P<name>\w+).*?(?(function)\$\$;(?:\nREVOKE [^;]+;)?|;)$"
)
_TRIGGER = r"^CREATE (?:CONSTRAINT )?TRIGGER (\w+) [\w ]+ ON \{schema\}\.(\w+).*?;$"

# The catalogue answers even a role that may not use the schema.
_RELATIONS = """
SELECT relname AS name, relpersistence = 'u' AS is_unlogged FROM pg_class
WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = %(schema)s)"""
_FUNCTIONS = """
SELECT proname AS name FROM pg_proc WHERE pronamespace = (SELECT oid FROM pg_namespace WHERE nspname = %(schema)s)"""
_TRIGGERS = """
SELECT tgname AS name, relname AS table, tgenabled AS state, tginitdeferred AS is_deferred
FROM pg_trigger JOIN pg_class ON pg_class.oid = tgrelid
WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = %(schema)s)"""

_WITHOUT = {
    "stamp_at_commit": "events are stored and never sent",
    "withdraw_at_commit": "an event that its own transaction cancels is still sent",
    "end_at_commit": "handlers' durations are not recorded",
}
_AFTERWARDS = {"stamp_at_commit": " Then `outbox audit --repair` sends what was recorded meanwhile."}


def version(case: Installation) -> Findings:
    found = relations(case)
    try:
        check(case.database.scalar if "migrations" in found else lambda _: False, case.settings)
    except SchemaError as error:
        problem = str(error).removesuffix(" Run `outbox migrate`.")
        command = shlex.join(["outbox", "migrate", "--schema", case.settings.schema])
        yield failure(problem, "Migrate it, unless the database or the schema setting is wrong.", command)
        return
    functions = {row.name for row in case.database.rows(_FUNCTIONS, schema=case.settings.schema)}
    # The latest definition of each, in the order of the first, so that the fixes can be run from the top.
    for (kind, name), made in {(each["kind"].lower(), each["name"]): each for each in _definitions(_OBJECT)}.items():
        unlogged = bool(made["unlogged"])
        if name not in (functions if kind == "function" else found):
            fix = "Restore it from a backup, or make it empty." if kind in ("table", "sequence") else "Make it again."
            yield failure(f"The {kind} {name} is missing.", fix, case.settings.qualify(made[0]))
        elif kind == "table" and found[name].is_unlogged != unlogged:
            yield _wrongly_logged(case, name, unlogged)
    yield ok(f'The schema "{case.settings.schema}" has all of version {available()[-1].version}.')


def relations(case: Installation) -> dict[str, Any]:
    return {row.name: row for row in case.database.rows(_RELATIONS, schema=case.settings.schema)}


def require(case: Installation) -> None:
    if "migrations" not in relations(case):
        raise Unchecked("The schema is not installed")


def _wrongly_logged(case: Installation, table: str, should_be_unlogged: bool) -> Finding:
    problem = "is logged, so a relay can miss a crash" if should_be_unlogged else "is unlogged, so a crash empties it"
    command = f"ALTER TABLE {{schema}}.{table} SET {'UNLOGGED' if should_be_unlogged else 'LOGGED'};"
    return failure(f"The table {table} {problem}.", "Change it back.", case.settings.qualify(command))


def triggers(case: Installation) -> Findings:
    require(case)
    found = {(row.name, row.table): row for row in case.database.rows(_TRIGGERS, schema=case.settings.schema)}
    expected = _definitions(_TRIGGER)
    for made in expected:
        name, table = made[1], made[2]
        if fault := _trigger_fault(found.get((name, table)), name, table, made[0]):
            problem, *commands = fault
            fix = f"Run this as the table's owner.{_AFTERWARDS.get(name, '')}"
            yield failure(f"{name} on {table} {problem}.", fix, *map(case.settings.qualify, commands))
    yield ok(f"All {len(expected)} are in force.")


def _trigger_fault(it: Any, name: str, table: str, create: str) -> list[str]:
    """The problem, and then the statements that mend it."""
    harm = _WITHOUT.get(name, "it does not run")
    always = bool(_definitions(f"ENABLE ALWAYS TRIGGER {name};"))
    enable = f"ALTER TABLE {{schema}}.{table} ENABLE {'ALWAYS ' * always}TRIGGER {name};"
    if it is None:
        return [f"is missing: {harm}", f"BEGIN;\n{create}\n{enable}\nCOMMIT;"]
    if it.is_deferred != ("INITIALLY DEFERRED" in create):
        drop = f"DROP TRIGGER {name} ON {{schema}}.{table};"
        return ["does not run at COMMIT, which the order rests on", f"BEGIN;\n{drop}\n{create}\n{enable}\nCOMMIT;"]
    if it.state in ("D", "R"):
        return [f"is {'disabled' if it.state == 'D' else 'enabled only for replicas'}: {harm}", enable]
    if always and it.state != "A":
        return [f"is not ENABLE ALWAYS: under session_replication_role = replica, {harm}", enable]
    return []


def _definitions(pattern: str) -> list[re.Match[str]]:
    return list(re.finditer(pattern, "\n".join(each.body for each in available()), re.MULTILINE | re.DOTALL))
