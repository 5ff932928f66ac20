import secrets
from contextlib import closing

import pytest
from aiosmtpd.controller import Controller

from outbox.console.sandbox.ports import HOST, reserved_port
from tests.examples.deployment import Deployment, Visitor
from tests.support.topics import Topics


@pytest.fixture(scope="package")
def deployment(services, tmp_path_factory):
    """One shop for all these tests, so each must leave its processes running."""
    if services.broker != "kafka":
        pytest.skip("needs a real broker, and this machine has only the mock")
    topics = Topics(services.bootstrap_servers)
    for name in ("mail", "orders", "reports", "settlements"):
        topics.create(2, name=f"shop.{name}")
    with (
        reserved_port() as web_port,
        reserved_port() as smtp_port,
        closing(Deployment(services, tmp_path_factory.mktemp("shop"), web_port, smtp_port)) as deployment,
    ):
        smtp = Controller(deployment.inbox, hostname=HOST, port=smtp_port, server_hostname="localhost")
        smtp.start()
        try:
            deployment.install()
            yield deployment
        finally:
            smtp.stop()


@pytest.fixture
def shop(deployment):
    """The logs are shown if the test fails."""
    yield deployment
    for log in deployment.logs.iterdir():
        print(f"--- {log.name}\n{log.read_text(errors='replace')[-4000:]}")


@pytest.fixture
def visitor(shop):
    with Visitor(shop.url) as visitor:
        yield visitor


@pytest.fixture
def email():
    return f"{secrets.token_hex(4)}@example.com"
