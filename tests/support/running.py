"""Run a relay or a consumer for the length of a test: on a thread, or as the real command."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]


@contextmanager
def running(service, **arguments):
    """Call `service.run()` on a thread. Leaving the block stops it, and raises what it raised."""
    errors = []

    def run():
        try:
            service.run(**arguments)
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield service
    finally:
        service.stop()
        thread.join(60)
        if errors:
            raise errors[0]
    assert not thread.is_alive(), "it did not stop"


def environment(settings, **extra):
    names = ("database_url", "bootstrap_servers", "schema", "lease_seconds")
    ours = {f"OUTBOX_{name.upper()}": str(value) for name in names if (value := getattr(settings, name))}
    return os.environ | ours | extra


def outbox_command(settings, *arguments, **extra):
    """Run `outbox ...` to its end."""
    command = [sys.executable, "-m", "outbox", *arguments]
    return subprocess.run(
        command, env=environment(settings, **extra), cwd=ROOT, capture_output=True, text=True, timeout=120
    )


class Service(subprocess.Popen):
    """`outbox ...` in the background. Keywords become environment variables."""

    def __init__(self, settings, log_path, *arguments, **extra):
        self._log_path = log_path
        with log_path.open("a") as log:
            command = [sys.executable, "-m", "outbox", *arguments]
            super().__init__(command, env=environment(settings, **extra), cwd=ROOT, stdout=log, stderr=log)

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def freeze(self):
        self.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.send_signal(signal.SIGCONT)

    def end(self):
        self.kill()
        self.wait()
