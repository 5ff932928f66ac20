"""Compare what the connected role may do with what each kind of process needs."""

import json

from outbox.console.doctor import grants, schema
from outbox.console.doctor.findings import Finding, Findings, failure, ok, warning
from outbox.console.doctor.grants import Grant, Role
from outbox.console.doctor.installation import Installation

# By oid, because a role that may not use the schema cannot look a name up in it. A missing object counts as held:
# the schema's check reports that.
_LACKING = """
SELECT wanted.* FROM json_to_recordset(%(wanted)s) AS wanted (kind text, name text, privilege text, "column" text)
JOIN pg_namespace AS home ON nspname = %(schema)s
LEFT JOIN pg_class AS relation ON relnamespace = home.oid AND relname = name
LEFT JOIN pg_attribute ON attrelid = relation.oid AND attname = "column"
LEFT JOIN pg_proc AS routine ON pronamespace = home.oid AND proname = name
WHERE NOT CASE
    WHEN kind = 'SCHEMA' THEN has_schema_privilege(home.oid, privilege)
    WHEN kind = 'FUNCTION' THEN has_function_privilege(routine.oid, privilege)
    WHEN kind = 'SEQUENCE' THEN has_sequence_privilege(relation.oid, privilege)
    WHEN "column" <> '' THEN has_column_privilege(relation.oid, attnum, privilege)
    ELSE has_table_privilege(relation.oid, privilege)
END"""


def check(installation: Installation) -> Findings:
    schema.require(installation)
    name = installation.database.scalar("SELECT current_user")
    lacking = {role: _lacking(installation, needs) for role, needs in grants.NEEDS.items()}
    served = [role for role in Role if not lacking[role] and installation.role in (None, role)]
    if served:
        yield ok(f"{name} can serve as: {', '.join(served)}.")
    else:
        nearest = min(Role, key=lambda role: len(lacking[role]) / len(grants.NEEDS[role]))
        yield _shortfall(installation, name, installation.role or nearest, lacking[installation.role or nearest])


def _lacking(installation: Installation, needs: set[Grant]) -> set[Grant]:
    wanted = json.dumps([grant._asdict() for grant in needs])
    return {
        Grant(*row) for row in installation.database.rows(_LACKING, wanted=wanted, schema=installation.settings.schema)
    }


def _shortfall(installation: Installation, name: str, role: Role, lacking: set[Grant]) -> Finding:
    fix, commands = "Run this as the schema's owner.", grants.statements(lacking, installation.settings.schema, name)
    if role is Role.APP and not lacking & grants.RECORD:
        return warning(
            f"{name} can record events, but not use all of dedup_key, cancel() and status().", fix, *commands
        )
    if installation.role:
        return failure(f"{name} lacks privileges that the {role} needs.", fix, *commands)
    problem = f"{name} can serve as none of: {', '.join(Role)}. It comes nearest to the {role}."
    return failure(problem, f"{fix} For another of them, give --role.", *commands)
