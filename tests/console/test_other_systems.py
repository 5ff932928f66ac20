"""Operating systems and server settings other than those of the other tests."""

import subprocess
import sys

from sqlalchemy import make_url

import outbox
from outbox.relay import Relay
from tests.consumers.rig import QUICK, writer
from tests.support.running import environment, outbox_command, running

WITHOUT_UNIX = """
import enum, signal, sys
import asyncio, subprocess, uuid_utils, psycopg, typer  # these ask the real platform what they may import

signal.Signals = enum.IntEnum("Signals", {"SIGINT": 2, "SIGTERM": 15})
del signal.SIGHUP, signal.SIGKILL, signal.SIGQUIT
sys.modules.update(fcntl=None, pwd=None, resource=None)

import outbox.testing.plugin, outbox.testing.watching
from outbox import record
from outbox.console.cli import main

main(["migrate"])
"""


def test_recording_migrating_and_testing_need_nothing_that_windows_lacks(empty_settings):
    command = [sys.executable, "-c", WITHOUT_UNIX]
    ended = subprocess.run(command, env=environment(empty_settings), capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0, ended.stderr


def test_everything_works_under_another_date_style(rig, engine):
    rig.sql(f"ALTER DATABASE {make_url(rig.settings.database_url).database} SET DateStyle = 'SQL, DMY'")
    consumer = writer(rig, lambda event: 1 / (event.data != "bad"), retry=QUICK)
    with engine.begin() as connection:
        sent, _ = (outbox.record(connection, rig.topic, name, key=name) for name in ("good", "bad"))
    with running(Relay()), running(consumer):
        assert (rig.wait_for_letters(1)[0].data, rig.wait_for_effects(1)) == ("bad", ["good"])
        shown = [outbox_command(rig.settings, *each) for each in (["status", "--json"], ["trace", str(sent)])]
    assert [(each.stderr, rig.name in each.stdout) for each in shown] == [("", True)] * 2
