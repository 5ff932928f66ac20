"""examples/django_app, as its README has a reader run it."""

import shutil
import subprocess
import sys

import pytest

from tests.support.running import ROOT, environment
from tests.support.waiting import wait_until

PLACE_ORDER = "from django.test import Client; Client().post('/orders', {'email': 'ada@example.com', 'total': 42})"
MORE_TESTS = """
import pytest
from django.db import connection, transaction
from django.test import TestCase

import outbox.django
from outbox.testing import watch

def test_the_driver():
    assert connection.Database.__name__ == {driver!r}

def test_a_test_that_has_not_asked_for_a_database_gets_none(request):
    with pytest.raises(RuntimeError, match="Database access not allowed"):
        request.getfixturevalue("outbox_events")

@pytest.mark.parametrize("again", range(2))
def test_the_fixtures_may_come_in_any_order_and_a_dedup_key_is_forgotten(outbox_events, transactional_db, again):
    with transaction.atomic():
        outbox.django.record("orders", again, dedup_key="form")
    outbox_events.assert_recorded("orders")

class WithoutPytest(TestCase):
    def test_it_watches(self):
        events = self.enterContext(watch(connection))
        outbox.django.record("orders", 1)
        events.assert_recorded("orders")
"""


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "examples/django_app", tmp_path / "app")


def python(folder, settings, *arguments):
    options = {"cwd": folder, "env": environment(settings), "capture_output": True, "text": True, "timeout": 200}
    ended = subprocess.run([sys.executable, *arguments], **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.mark.parametrize("driver", ["psycopg", pytest.param("psycopg2", marks=pytest.mark.long)])
def test_its_own_tests_pass_under_pytest_django(folder, empty_settings, driver):
    (folder / "tests/test_more.py").write_text(MORE_TESTS.format(driver=driver))
    flags = ["--no-migrations"] if driver == "psycopg2" else []
    with (folder / "settings.py").open("a") as settings:
        settings.write("import outbox.django; outbox.django.keep_psycopg2()\n" if driver == "psycopg2" else "")
    assert "11 passed" in python(folder, empty_settings, "-m", "pytest", *flags)


@pytest.mark.usefixtures("kafka")
def test_an_order_ends_in_one_invoice_and_a_mail(folder, empty_settings):
    python(folder, empty_settings, "manage.py", "migrate")
    order = f"from django.conf import settings; settings.ALLOWED_HOSTS = ['*']; {PLACE_ORDER}"
    python(folder, empty_settings, "manage.py", "shell", "-c", order)
    log, commands = folder / "log", [["relay"], ["consume", "shop.billing:billing"]]
    with log.open("w") as output:
        options = {"cwd": folder, "env": environment(empty_settings), "stdout": output, "stderr": output}
        services = [subprocess.Popen([sys.executable, "manage.py", "outbox", *each], **options) for each in commands]
    try:
        wait_until(lambda: "Subject: Invoice 1\n" in log.read_text(), what="the mail")
    finally:
        for service in services:
            service.terminate()
        codes = [service.wait(60) for service in services]
        print(log.read_text())
    assert codes == [0, 0]
