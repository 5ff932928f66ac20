"""The pytest plugin. It has no hooks and no automatic fixtures, and loads the rest only for a test that asks."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from outbox.testing.watching import Events

_NO_BIND = """\
outbox_events needs to know which database your tests use. Add this to conftest.py:

    @pytest.fixture
    def outbox_bind(session):  # your own fixture: a Session, a Connection or an Engine
        return session"""


@pytest.fixture
def outbox_bind(request: pytest.FixtureRequest) -> Any:
    """Override this to return the Session, Connection or Engine that the test uses. A Django project need not."""
    django_apps = sys.modules.get("django.apps")
    if not (django_apps and django_apps.apps.ready and django_apps.apps.is_installed("outbox.django")):
        pytest.fail(_NO_BIND, pytrace=False)
    from django.db import connection

    # pytest-django's fixture must come first. But it is never asked for on the test's behalf: a test database is made
    # only if some test has asked for one itself, and without one the fixture would open up the real database.
    for name in {"db", "transactional_db"}.intersection(request.fixturenames):
        request.getfixturevalue(name)
    return connection


@pytest.fixture
def outbox_events(outbox_bind: Any) -> Iterator["Events"]:
    """The events that this test records: assert on them, and deliver them to consumers."""
    from outbox.testing.watching import watch

    with watch(outbox_bind) as events:
        yield events
