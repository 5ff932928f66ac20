"""claim(), called as SQL. The consumers' tests cover its verdicts."""

import json

import psycopg
import pytest

from outbox.console.doctor.grants import NEEDS, Role, statements
from tests.console.doctor.support import new_role


def claim(connection, *events, take=True):
    given = [{"n": n, "lane": n, "source": "test", "parked": False} | event for n, event in enumerate(events)]
    statement = "SELECT outbox.claim('c', %s, %s, 61000, now(), false)"
    return connection.execute(statement, [json.dumps(given), take]).fetchone()[0]


def test_a_digest_is_stored_with_its_event_and_not_with_a_business_id(ledger, sql):
    with ledger.connect() as connection:
        verdicts = claim(connection, {"id": "a", "digest": -(2**63), "alias": "b", "alias_source": "#"}, {"id": "c"})
    assert verdicts == ["run", "run"]
    stored = sql("SELECT event_id, digest FROM outbox.processed_events ORDER BY 1")
    assert stored == [("a", -(2**63)), ("b", None), ("c", None)]


def test_an_event_is_claimed_alone_just_as_it_is_among_others(ledger, sql):
    event = {"at": "2030-01-01T00:00:00Z", "digest": 7, "attempts": 2, "error": "ValueError"}
    with ledger.connect() as connection:
        for expected in ("run", "done"):
            assert claim(connection, event | {"id": "alone"}) == [expected]
            assert claim(connection, event | {"id": "among"}, event | {"id": "others"}) == [expected] * 2
    stored = sql("""SELECT to_jsonb(it) - 'event_id' - 'call_id' FROM outbox.processed_events AS it
        JOIN outbox.calls ON calls.id = call_id""")
    assert stored == [stored[0]] * 3
    assert ledger.count("calls") == 2


def test_serializable_handlers_do_not_conflict_over_their_claims(ledger, sql):
    with ledger.connect() as first, ledger.connect() as second:
        for name, connection in {"a": first, "b": second}.items():
            connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
            assert claim(connection, {"id": name}) == ["run"]
        read = {name for (name,) in sql("SELECT relation::regclass::text FROM pg_locks WHERE mode = 'SIReadLock'")}
    assert read
    assert not [name for name in read if "processed" in name or "calls" in name]
    assert ledger.count("processed_events") == 2


@pytest.mark.parametrize("take", [True, False])
def test_a_role_that_cannot_see_how_far_pruning_has_got_can_claim_nothing(settings, sql, take):
    name, login = new_role(settings, sql)
    sql("".join(statements(NEEDS[Role.CONSUMER], settings.schema, name)))
    with psycopg.connect(login.database_url, autocommit=True) as connection:
        assert claim(connection, {"id": "a"}, take=take) == ["run"]  # nothing has been pruned
        sql("SELECT outbox.begin_pruning('c', '1 day')")
        sql(f'REVOKE ALL ON outbox.pruning_up_to FROM "{name}"')
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match="pruning_up_to"):
            claim(connection, {"id": "b"}, take=take)
