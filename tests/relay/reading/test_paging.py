"""Pages grow where each query is costly."""

import pytest

from outbox.db import connection
from outbox.relay import Relay
from outbox.relay.buffer import buffer
from outbox.relay.reading import pending
from tests.relay.ledger import database_proxy
from tests.support.running import running


@pytest.mark.parametrize(("way", "most"), [("near", buffer.PAGE_ROWS), ("far", buffer.LONG_PAGE_ROWS)])
def test_a_far_database_is_asked_for_longer_pages(settings, ledger, topics, monkeypatch, way, most):
    monkeypatch.setattr(connection, "NEAR_SECONDS", 0.002 if way == "far" else 3600)
    sizes, pages = [], pending.pages

    def measured(*arguments):
        answers = pages(*arguments)
        sizes.append(sum(map(len, answers)))
        return answers

    monkeypatch.setattr(pending, "pages", measured)
    topic = topics.create()
    ledger.fill(topic, 2 * buffer.LONG_PAGE_ROWS, keys=100)
    with database_proxy(settings, round_trip=0.005) as (_, far), running(Relay(far)):
        ledger.drained()
    assert max(sizes) == most
    ledger.check(topics, topic)
