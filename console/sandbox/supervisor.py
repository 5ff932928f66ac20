"""Run one program on behalf of an owner, and end it when the owner is gone.

Usage: supervisor.py ABORT_SIGNAL USER PROGRAM [ARGUMENT...], where an empty USER means the current one.

Standard input is a pipe from the owner. A byte on it is the signal to stop the program with. The kernel closes
the pipe however the owner dies, and the program then gets ABORT_SIGNAL. This file runs as a script, on the
standard library alone.
"""

import os
import pwd
import signal
import subprocess
import sys
import threading

GRACE_SECONDS = 30


def spawn(command: list[str], user: str) -> subprocess.Popen[bytes]:
    if not user:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL)
    account = pwd.getpwnam(user)
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, user=user, group=account.pw_gid, extra_groups=[])


def obey_owner(program: subprocess.Popen[bytes], abort: int) -> None:
    order = os.read(sys.stdin.fileno(), 1)
    program.send_signal(order[0] if order else abort)
    try:
        program.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        program.kill()


def main(abort: str, user: str, *command: str) -> int:
    # An ignored signal is inherited, and a shell's background jobs ignore SIGINT and SIGQUIT.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    program = spawn(list(command), user)
    signal.signal(signal.SIGTERM, lambda *_: program.send_signal(int(abort)))
    threading.Thread(target=obey_owner, args=(program, int(abort)), daemon=True).start()
    status = program.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
