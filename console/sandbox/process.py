"""Temporary folders and processes that do not outlive their owner, even one killed with SIGKILL.

Each runs in a session of its own, so Ctrl-C in a terminal reaches the owner alone.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL, Signals

from outbox.errors import OutboxError

SUPERVISOR = Path(__file__).with_name("supervisor.py")
LOG_TAIL_LINES = 25


class Workspace:
    """A private temporary folder, removed by `close()` or once its owner and all its processes are gone."""

    def __init__(self, name: str, *, parent: Path | None = None) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=f"outbox-{name}-", dir=parent)).resolve()
        # `read` returns on a line from close(), or when the last holder of the lifeline has exited.
        reader, self.lifeline = os.pipe()
        self._cleaner = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r line; command -p rm -rf -- "$1"', "outbox-cleaner", self.path],
            stdin=reader,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.close(reader)

    def close(self) -> None:
        os.write(self.lifeline, b"\n")
        os.close(self.lifeline)
        self._cleaner.wait()


class Process:
    """A program that runs in a workspace and logs there. It can be started again after it has stopped.

    `abort` is the signal that ends it at once, children included.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[str | Path],
        workspace: Workspace,
        *,
        abort: Signals = SIGKILL,
        user: str = "",
    ) -> None:
        self._name = name
        self._command = [sys.executable, "-I", "-S", str(SUPERVISOR), str(abort.value), user, *map(str, command)]
        self._workspace = workspace
        self._abort = abort
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._log = workspace.path / f"{name.lower().replace(' ', '-')}.log"

    @property
    def running(self) -> bool:
        return self._supervisor is not None and self._supervisor.poll() is None

    def start(self) -> None:
        if not self.running:
            self.stop()
            self._supervisor = self._spawn()

    def stop(self, signal: Signals | None = None) -> None:
        """Send `signal`, or else the abort signal, and wait for the exit."""
        if self._supervisor is not None:
            # The supervisor escalates to SIGKILL, so this wait is bounded.
            self._supervisor.communicate(bytes([signal or self._abort]) if self.running else None)
            self._supervisor = None

    def run(self, timeout: float) -> None:
        """Run to the end, and raise unless the program succeeded in time."""
        supervisor = self._supervisor = self._spawn()
        try:
            with suppress(subprocess.TimeoutExpired):
                supervisor.wait(timeout)
            if supervisor.returncode != 0:
                raise self.failure(f"did not finish in {timeout:g} s" if supervisor.returncode is None else "failed")
        finally:
            self.stop()

    def check(self) -> None:
        if not self.running:
            raise self.failure("has exited")

    def failure(self, what: str) -> OutboxError:
        tail = "\n".join(self._log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:])
        return OutboxError(f"{self._name} {what}. The end of its log:\n{tail or '(empty)'}")

    def _spawn(self) -> subprocess.Popen[bytes]:
        self._log.touch(mode=0o600)
        with self._log.open("ab") as log:
            return subprocess.Popen(
                self._command,
                cwd=self._workspace.path,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[self._workspace.lifeline],
                start_new_session=True,
            )
