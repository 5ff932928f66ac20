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
    existing = topics.admin.list_topics(timeout=30).topics  # a test process can come back to this package
    for name in ("shop.mail", "shop.orders", "shop.reports", "shop.settlements"):
        topics.recreate(name, 2) if name in existing else topics.create(2, name=name)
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
