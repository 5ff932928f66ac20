"""Pages grow where each query is costly."""

import pytest

from outbox.db.connection import DatabaseConnection
from outbox.relay import Relay
from outbox.relay.tuning import Tuning
from tests.relay.ledger import database_proxy
from tests.support.running import running


@pytest.mark.parametrize(
    ("slow_query", "most"), [(3600, Tuning.page_rows), (0.002, Tuning.long_page_rows)], ids=["near", "far"]
)
def test_a_far_database_is_asked_for_longer_pages(settings, ledger, topics, slow_query, most):
    sizes = []

    class CountingConnection(DatabaseConnection):
        def read(self, query, **values):
            rows = super().read(query, **values)
            sizes.append(len(rows))
            return rows

    topic, tuning = topics.create(), Tuning(slow_query=slow_query, connection_class=CountingConnection)
    ledger.fill(topic, 3 * tuning.long_page_rows, keys=100)
    with database_proxy(settings, round_trip=0.005) as (_, far), running(Relay(far, tuning=tuning)):
        ledger.drained()
    assert max(sizes) == most
    ledger.check(topics, topic)
