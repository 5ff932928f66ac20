"""`outbox dev` sets everything up, follows the code, and leaves no process behind."""

import os
import re
import secrets
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psycopg
import pytest
from sqlalchemy import make_url

import outbox
from tests.support.running import environment
from tests.support.waiting import wait_until

APP = """
from outbox.consumers import Consumer

consumer = Consumer("{topic}")

@consumer.external("{topic}")
def handle(event):
    print("{version} handles " + event.data)
"""


class Dev(subprocess.Popen):
    """Every process that it starts inherits a variable, by which to find them."""

    def __init__(self, folder, variables, command):
        self._log, self._mark = folder / "dev.log", secrets.token_hex()
        with self._log.open("w") as log:
            variables = variables | {"MARK": self._mark}
            super().__init__([sys.executable, *command, "--port=0"], cwd=folder, env=variables, stdout=log, stderr=log)

    @property
    def log(self):
        return self._log.read_text()

    def expect(self, pattern):
        found = wait_until(lambda: re.search(pattern, self.log) or self.poll() is not None, 120, what=pattern)
        assert found is not True, "it has exited"
        return found

    def family(self):
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                found += [path.parent.name] * (self._mark.encode() in path.read_bytes())
        return found


@pytest.fixture
def dev(tmp_path):
    def start(variables, *command):
        process = stack.enter_context(Dev(tmp_path, variables, command or ("-m", "outbox", "dev", "app:consumer")))
        stack.callback(lambda: (process.terminate(), print(process.log)))
        return process

    with ExitStack() as stack:
        yield start


@pytest.fixture
def topic():
    return f"dev-{secrets.token_hex(4)}"


def record(url, topic, data):
    with psycopg.connect(url) as connection:
        outbox.record(connection, topic, data)


@pytest.mark.usefixtures("kafka")
def test_it_sets_up_reloads_and_survives_a_syntax_error(empty_settings, dev, topic, tmp_path):
    app, url = tmp_path / "app.py", empty_settings.database_url
    app.write_text(APP.format(topic=topic, version="old"))
    process = dev(environment(empty_settings))
    process.expect(f"Created topic {topic}")
    record(url, topic, "first")
    process.expect("old handles first")

    app.write_text("def broken(:")
    process.expect(r"(?s)SyntaxError.*They start again when a file changes")
    record(url, topic, "second")
    assert "token" in httpx.get(process.expect(r"http://\S+")[0], trust_env=False).text  # the page to sign in
    app.write_text(APP.format(topic=topic, version="new"))
    process.expect("new handles second")

    assert len(process.family()) == 3 or sys.platform != "linux"
    process.kill()
    wait_until(lambda: not process.family())


@pytest.mark.long
def test_with_no_urls_it_starts_a_sandbox_and_follows_the_settings_file(dev, topic, tmp_path):
    (tmp_path / "app.py").write_text(APP.format(topic=topic, version="it"))
    process = dev(dict(os.environ))
    url = process.expect(r"export OUTBOX_DATABASE_URL=(\S+)")[1]
    process.expect("has started")
    record(url, topic, "first")
    process.expect("it handles first")

    (tmp_path / "outbox.toml").write_text("[broken")
    process.expect("The relay keeps its old settings")
    (tmp_path / "outbox.toml").write_text(f'[schedules.tick]\ncron = "* * * * * *"\ntopic = "{topic}"\ndata = "tick"')
    process.expect("it handles tick")

    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0
    assert process.family() == []


@pytest.mark.long
def test_an_app_that_configures_another_database_is_told_so(empty_settings, dev, topic, tmp_path):
    configuring = f"import outbox\noutbox.configure(database_url='{empty_settings.database_url}_other')"
    (tmp_path / "app.py").write_text(configuring + APP.format(topic=topic, version="it"))
    variables = environment(empty_settings)
    del variables["OUTBOX_BOOTSTRAP_SERVERS"]
    process = dev(variables)
    process.expect("export OUTBOX_BOOTSTRAP_SERVERS")
    process.expect("configures another database_url")
    process.terminate()
    assert (process.wait(60), process.family()) == (0, [])


MANAGE = """
import os, sys
from django.core.management import execute_from_command_line

os.environ["DJANGO_SETTINGS_MODULE"] = "site_settings"
execute_from_command_line(sys.argv)
"""


@pytest.mark.long
@pytest.mark.usefixtures("kafka")
def test_under_manage_py_it_runs_djangos_consumers_beside_others(empty_settings, dev, topic, tmp_path):
    url = make_url(empty_settings.database_url)
    login = {"NAME": url.database, "USER": url.username, "PASSWORD": url.password, "HOST": url.host, "PORT": url.port}
    databases = {"default": {"ENGINE": "django.db.backends.postgresql", **login}}
    (tmp_path / "manage.py").write_text(MANAGE)
    (tmp_path / "site_settings.py").write_text(f"INSTALLED_APPS = ['outbox.django']\nDATABASES = {databases}")
    (tmp_path / "app.py").write_text(APP.format(topic=topic, version="plain"))
    of_django = APP.replace("outbox.consumers", "outbox.django").replace("external", "handler")
    (tmp_path / "jobs.py").write_text(
        of_django.replace('Consumer("', 'Consumer("d').format(topic=topic, version="Django")
    )
    variables = environment(empty_settings)
    del variables["OUTBOX_DATABASE_URL"]
    process = dev(variables, "manage.py", "outbox", "dev", "app:consumer", "jobs:consumer")
    process.expect("has started")
    record(empty_settings.database_url, topic, "first")
    process.expect("Django handles")
    process.expect("plain handles")
