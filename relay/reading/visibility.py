"""Make sure that the relay's role sees every row. Row-level security hides rows and gives no error.

To the relay a hidden event looks deleted, a hidden pending row is never sent, and a hidden dead letter does not hold
its key. So the relay does not run unless every policy that applies to it is known to let all rows through.
"""

from outbox.db.connection import DatabaseConnection, array
from outbox.errors import ConfigurationError, OutboxError

# The commands are pg_policy's letters for SELECT, UPDATE and DELETE. A refused INSERT is an error anyway.
# A row passes if any permissive policy lets it, and every restrictive one does. Role 0 is PUBLIC.
_RESTRICTED = """
SELECT DISTINCT relation::text, current_user::text
FROM (
    VALUES ('{schema}.events'::regclass, 'r'), ('{schema}.pending', 'rwd'), ('{schema}.held', 'rwd'),
           ('{schema}.scheduled', 'rwd'), ('{schema}.schedules', 'rw'), ('{schema}.schedule_runs', 'r'),
           ('{schema}.lease', 'rwd')
) AS needed (relation, commands), string_to_table(commands, NULL) AS command
WHERE row_security_active(relation) AND (
    SELECT bool_or(polpermissive AND passes_all) AND bool_and(polpermissive OR passes_all)
    FROM pg_policy, LATERAL (SELECT pg_get_expr(polqual, polrelid) = 'true') AS judged (passes_all)
    WHERE polrelid = relation AND polcmd::text IN (command, '*') AND polqual IS NOT NULL
      AND EXISTS (SELECT FROM unnest(polroles) AS role WHERE role = 0 OR pg_has_role(role, 'USAGE'))
) IS NOT TRUE"""

_ANY_EXISTS = "SELECT EXISTS (SELECT FROM {schema}.events WHERE id = ANY (%(ids)s::uuid[]))"


class EventsReappeared(OutboxError):
    def __init__(self) -> None:
        super().__init__("events that seemed to be deleted are there after all")


def require_all_rows(connection: DatabaseConnection) -> None:
    _refuse(connection.often(_RESTRICTED))


def require_deleted(connection: DatabaseConnection, ids: list[str]) -> None:
    """Raise unless these events, which a query has not found, are really gone.

    A policy may have hidden them and been dropped since. So this looks again, which also locks the table against any
    change of its policies until they have been read.
    """
    [(any_exists,)], restricted = connection.run(f"{_ANY_EXISTS}; {_RESTRICTED}", ids=array(ids))
    _refuse(restricted)
    if any_exists:
        raise EventsReappeared


def _refuse(restricted: list[tuple[str, str]]) -> None:
    if restricted:
        tables, role = ", ".join(sorted(table for table, _ in restricted)), restricted[0][1]
        raise ConfigurationError(
            f"Row-level security can hide rows of {tables} from the relay's role, {role}. Events wait until it sees "
            "them all. Give the role BYPASSRLS, or on each table a policy with USING (true) and no restrictive one."
        )
