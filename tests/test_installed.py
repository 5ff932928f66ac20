"""The package as a new user meets it: installed outside the checkout, with the README and the demo."""

import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import psycopg
import pytest

from outbox.console.demo.counts import Tally
from tests.support.running import ROOT, environment
from tests.support.waiting import wait_until


def run(*command, **options):
    ended = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=220, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def snapshot(folder):
    """A git repository of the working tree, so that uncommitted changes are tested too."""
    git = ("git", f"--git-dir={folder}/.git", f"--work-tree={ROOT}", "-c", "user.name=test", "-c", "user.email=test@")
    run("git", "init", folder)
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "commit", "--no-gpg-sign", "--message=snapshot", cwd=ROOT)
    run("git", "checkout", ".", cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installed_copy_runs_the_demo(source, tmp_path):
    pip, tree = (sys.executable, "-m", "pip"), snapshot(tmp_path / "tree")
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, tree)
    target = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{tree.as_uri()}"

    home = tmp_path / "environment"
    venv.create(home)
    run(*pip, "--python", home / "bin/python", "install", "--no-deps", target, cwd=tmp_path)
    packages = next(home.glob("lib/*/site-packages"))
    assert [each.name for each in packages.iterdir() if each.suffix != ".dist-info"] == ["outbox"]
    # The dependencies are borrowed. A path in a .pth file is not searched for the checkout's editable install.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    printed = run(home / "bin/outbox", "demo", cwd=tmp_path)
    figures = {name: int(number) for name, number in re.findall(r"^  (\w+ \w+) +(\d+)$", printed, re.MULTILINE)}
    assert figures.pop("duplicates absorbed") > 0
    assert figures == {"orders committed": 900, "events published": 900, "invoices written": 900}


@pytest.mark.parametrize(
    ("published", "invoiced", "fault"),
    [
        ([1], [1, 2], "Kafka does not hold"),
        ([1, 2, 3], [1, 2], "Kafka does not hold"),
        ([1, 2], [1], "not one to one"),
        ([1, 2], [1, 2, 2], "not one to one"),
        ([1, 2], [2, 1], "out of order"),
    ],
)
def test_the_demo_notices_when_its_counts_disagree(published, invoiced, fault):
    (found,) = Tally([1, 2], published, [(7, order) for order in invoiced]).faults()
    assert fault in found


@pytest.mark.usefixtures("kafka")
def test_the_readmes_steps_end_in_an_invoice(empty_settings, tmp_path):
    readme = (ROOT / "README.md").read_text()
    (tmp_path / "shop.py").write_text(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    steps = re.findall(r"^\$ ((?:outbox (?!sandbox)|python ).*?)(?: +#.*)?$", readme, re.MULTILINE)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": environment(empty_settings, PATH=path)}

    def invoices():
        with psycopg.connect(empty_settings.database_url) as connection:
            return connection.execute("SELECT order_id FROM invoices").fetchall()

    for step in steps[:-1]:
        run(*step.split(), **options)
    with subprocess.Popen(steps[-1].split(), **options) as consumer:
        try:
            assert wait_until(invoices) == [(42,)]
        finally:
            consumer.terminate()
    assert consumer.returncode == 0


def test_a_type_checker_in_another_project_finds_every_sub_package_of_an_editable_install(tmp_path):
    (tmp_path / "app.py").write_text("import outbox.console, outbox.consumers, outbox.migrations, outbox.relay\n")
    assert "Success" in run(sys.executable, "-m", "mypy", "--follow-imports=skip", "app.py", cwd=tmp_path)
