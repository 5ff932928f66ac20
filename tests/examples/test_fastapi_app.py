"""The FastAPI example, in this process, beside a real relay."""

import runpy

import pytest
import structlog
from fastapi.testclient import TestClient

from outbox.relay import Relay
from tests.support.running import ROOT, environment, running
from tests.support.waiting import wait_until


@pytest.fixture
def logged():
    with structlog.testing.capture_logs([structlog.contextvars.merge_contextvars]) as lines:
        yield lines


def test_an_order_is_invoiced_under_its_requests_tenant_and_correlation_id(settings, topics, logged, monkeypatch):
    topics.create(name="billing.orders")
    for name, value in environment(settings).items():
        monkeypatch.setenv(name, value)
    example = runpy.run_path(ROOT / "examples" / "fastapi_app" / "main.py")
    acme, globex = {"X-Tenant": "acme"}, {"X-Tenant": "globex"}

    with running(Relay(settings)), TestClient(example["app"]) as client:
        assert client.post("/orders", headers=acme, json={"total": "0"}).status_code == 422
        assert client.post("/orders", headers=acme, json={"total": "19.90"}).json() == {"id": 1}
        assert client.post("/orders", headers=globex, json={"total": "5"}).json() == {"id": 2}
        invoices = [wait_until(lambda of=of: client.get("/invoices", headers=of).json()) for of in (acme, globex)]

    assert invoices == [[{"order_id": 1, "total": "19.90"}], [{"order_id": 2, "total": "5"}]]
    ids = {(line["event"], line["order_id"]): line["correlation_id"] for line in logged}
    assert ids["placed", 1] == ids["invoicing", 1] != ids["placed", 2] == ids["invoicing", 2]
    assert sum(topics.committed("billing", "billing.orders")) == 2
