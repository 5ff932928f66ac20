"""The process that runs the application's consumers, as the session sees it."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import msgspec

from outbox.console.sandbox.process import SUPERVISOR

STOP_SECONDS = 10  # for running calls to end. One that is then killed runs again in the next process
ORDERS = "_OUTBOX_DEV"  # the variable that holds them. A command line would show the database's password


class Orders(msgspec.Struct):
    names: list[str]  # each MODULE:NAME
    settings: dict[str, str]
    creates_topics: bool
    django_path: list[str] | None  # sys.path, if Django is to be set up as manage.py has done here


class Child:
    """The sandbox's supervisor ends it if this process is killed. It has a process group of its own."""

    def __init__(self) -> None:
        self._supervisor: subprocess.Popen[bytes] | None = None

    def start(self, orders: Orders) -> None:
        self.stop()
        # -B, because cached bytecode is taken for current after an edit within the same second that keeps the size.
        program = [sys.executable, "-B", "-u", "-m", "outbox.console.dev.consuming"]
        variables = {f"OUTBOX_{name.upper()}": value for name, value in orders.settings.items()}
        self._supervisor = subprocess.Popen(
            [sys.executable, "-I", "-S", str(SUPERVISOR), str(signal.SIGKILL.value), "", *program],
            env=os.environ | variables | {ORDERS: msgspec.json.encode(orders).decode()},
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def has_ended(self) -> bool:
        """True once for each process that has ended by itself."""
        if self._supervisor is None or self._supervisor.poll() is None:
            return False
        self.stop()
        return True

    def stop(self) -> None:
        if (supervisor := self._supervisor) is None:
            return
        self._supervisor = None
        try:
            with suppress(subprocess.TimeoutExpired):
                supervisor.communicate(bytes([signal.SIGTERM]), STOP_SECONDS)
        finally:
            with suppress(ProcessLookupError, PermissionError):  # the group is empty
                os.killpg(supervisor.pid, signal.SIGKILL)  # with whatever its handlers have started
            supervisor.wait()
