"""Run the last release, taken from this repository's history, beside the code under test.

Give `variables()` to whatever starts a process: `spawn("relay", **released.variables())`, `Service(...)` or
`outbox_command(...)`. A module of ours that such a process imports, as `outbox consume` does, may use only the names
that the release has.
"""

import atexit
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest

from tests.support.running import ROOT, environment

COMMIT = "4fcd92d12af44baee57df8451421da1a99dbb47e"
SCHEMA_VERSION = 2
SUB_PACKAGES = ["console", "consumers", "migrations", "relay"]  # top-level folders, which are installed inside `outbox`


def variables():
    """The environment variables under which `import outbox` finds the release, and `import tests` still finds us."""
    # Without PYTHONSAFEPATH the working directory would come first, and it has the current `outbox`.
    return {"PYTHONPATH": os.pathsep.join([str(unpacked()), str(ROOT)]), "PYTHONSAFEPATH": "1"}


def python(settings, *arguments):
    """Run Python with the release to its end, and return what it prints."""
    env = environment(settings, **variables())
    ended = subprocess.run([sys.executable, *arguments], env=env, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def command(settings, *arguments):
    """Run the release's `outbox ...` to its end, and return what it prints."""
    return python(settings, "-m", "outbox", *arguments)


@cache
def unpacked():
    """The folder that has the release's package."""
    if not (ROOT / ".git").exists() and os.environ.get("CI") != "true":
        pytest.skip("needs the last release from git, and this copy of the source has no history")
    archive = subprocess.run(["git", "archive", COMMIT, "outbox", *SUB_PACKAGES], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"Cannot read {COMMIT}. Run `git fetch --unshallow`. {archive.stderr.decode()}"
    folder = Path(tempfile.mkdtemp(prefix="outbox-released-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    for name in SUB_PACKAGES:
        (folder / name).rename(folder / "outbox" / name)
    compileall.compile_dir(folder, quiet=1)  # under PYTHONDONTWRITEBYTECODE, each process would compile it again
    return folder
