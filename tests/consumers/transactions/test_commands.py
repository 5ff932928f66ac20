"""The claim's values arrive as they are, and its errors as SQLAlchemy's, whichever way it is sent."""

import pytest
from sqlalchemy import exc
from sqlalchemy.orm import sessionmaker

from outbox.consumers.transactions.sqlalchemy_sync import SessionTransactions
from outbox.errors import sqlstate
from tests.consumers.rig import writer
from tests.consumers.transactions.test_connection import AWKWARD
from tests.support.running import running

pytestmark = pytest.mark.sqlalchemy


def claim(engine, expression, values, **options):
    with SessionTransactions(engine, sessionmaker(engine)).begin() as transaction:
        return transaction.claim(expression, values, **options)


@pytest.mark.parametrize("encoding", ["UTF8", "LATIN1", "SJIS"])
@pytest.mark.parametrize("conforming", ["on", "off"])
def test_any_text_in_a_claim_stays_text(committing_app, encoding, conforming):
    options = f"-c client_encoding={encoding} -c standard_conforming_strings={conforming}"
    engine = committing_app.new_engine(connect_args={"options": options})
    # In SJIS, the second byte of this character is that of a backslash.
    texts = [each.replace("é", "表") for each in AWKWARD] + ["表'; --"] if encoding == "SJIS" else AWKWARD
    assert [claim(engine, "%(text)s::text", {"text": each}) for each in texts] == texts


@pytest.mark.parametrize(("code", "kind"), [("OB001", exc.DBAPIError), ("55P03", exc.OperationalError)])
def test_a_claims_error_has_its_class_and_code_and_leaves_the_connection_clean(committing_app, code, kind):
    engine = committing_app.new_engine(pool_size=1, max_overflow=0)
    with engine.begin() as connection:
        body = f"BEGIN RAISE SQLSTATE '{code}'; END"
        connection.exec_driver_sql(f"CREATE OR REPLACE FUNCTION fail() RETURNS text LANGUAGE plpgsql AS $${body}$$")
    with pytest.raises(kind) as raised:
        claim(engine, "fail()", {})
    assert (sqlstate(raised.value), raised.value.connection_invalidated) == (code, False)
    with engine.connect() as connection:
        assert not connection.connection.driver_connection.autocommit
        assert connection.exec_driver_sql("SELECT 1").scalar() == 1


def test_confidential_values_stay_out_of_the_sql_where_the_driver_allows(committing_app):
    engine = committing_app.engine
    sql = claim(engine, "current_query() || length(%(error)s::text)", {"error": "a secret"}, confidential=True)
    assert ("secret" in sql) == (engine.dialect.driver == "psycopg2")


def test_a_business_id_is_not_in_the_text_of_the_claim(rig):
    rig.sql("""CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN INSERT INTO effects (name) VALUES (current_query()); RETURN NULL; END $$;
        CREATE TRIGGER note AFTER INSERT ON outbox.processed_events EXECUTE FUNCTION note()""")
    rig.send("secret1")
    with running(writer(rig, dedup_by=lambda event: event.data)):
        sql, effect = rig.wait_for_effects(2)
    assert (".claim(" in sql, "secret" in sql, effect) == (True, False, "secret1")
