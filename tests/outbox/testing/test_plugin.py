"""The pytest plugin, in another project's test run."""

import subprocess
import sys

from tests.docs import manual

pytest_plugins = ["pytester"]

UNAWARE = """
import sys

def test_nothing_heavy_is_loaded(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("outbox")
    assert not {"sqlalchemy", "psycopg", "pydantic", "msgspec", "confluent_kafka"} & sys.modules.keys()

def test_no_fixture_is_automatic(request):
    assert not [name for name in request.fixturenames if "outbox" in name]

def test_without_a_bind(outbox_events):
    pass
"""
FAILING = """
from shop.billing import billing
import outbox

def test_a_bug_in_a_handler(session, outbox_events):
    outbox.record(session, "orders", {"order_id": 1}, type="order.placed")
    outbox_events.deliver(billing)
"""


def test_a_project_that_does_not_use_it_pays_nothing(pytester):
    pytester.makepyfile(UNAWARE)
    result = pytester.runpytest_subprocess(timeout=120)
    result.assert_outcomes(passed=2, errors=1, warnings=0)
    result.stdout.fnmatch_lines(["*Add this to conftest.py:", "*def outbox_bind(session):*"])


def test_the_manuals_tests_pass_and_a_handlers_bug_is_shown_at_its_line(pytester, settings, sql, monkeypatch):
    manual.save(pytester.path, "quickstart.md", "testing.md")
    pytester.makepyfile(test_failing=FAILING)
    monkeypatch.setenv("OUTBOX_DATABASE_URL", settings.database_url)
    subprocess.run([sys.executable, "-m", "shop.orders"], check=True, timeout=120)

    result = pytester.runpytest_subprocess("-W", "error", timeout=120)

    result.assert_outcomes(passed=5, failed=1)
    result.stdout.fnmatch_lines([">*session.add(Invoice(*", "E*KeyError: 'total'", "E*invoice of consumer 'billing'*"])
    assert sql("SELECT (SELECT count(*) FROM outbox.events), (SELECT count(*) FROM invoices)") == [(1, 0)]
