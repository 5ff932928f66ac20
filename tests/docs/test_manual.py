"""The manual's code runs, its links lead somewhere, and its reference is whole."""

import ast
import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock
from urllib.parse import unquote

import pytest
import typer
from prometheus_client import REGISTRY

import outbox
from outbox.console.cli import app
from outbox.db import database
from outbox.testing import watch
from tests.docs import manual
from tests.support.running import ROOT, environment
from tests.support.waiting import wait_until

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(manual.DOCS.glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_every_relative_link_and_anchor_resolves(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose(page)):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@each_page
def test_every_python_block_compiles(page):
    for block in manual.blocks(page, "python"):
        compile(block, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def commands(command, name="outbox"):
    if not hasattr(command, "commands"):
        return {name}
    return {found for word, inner in command.commands.items() for found in commands(inner, f"{name} {word}")}


def public_modules():
    """Those that declare `__all__`."""
    for folder in ("outbox", "console", "consumers", "migrations", "relay"):
        for path in (ROOT / folder).rglob("*.py"):
            if re.search(r"^__all__ =", path.read_text(), re.MULTILINE):
                parts = path.relative_to(ROOT).with_suffix("").parts
                yield ".".join(["outbox", *(part for part in parts if part not in ("outbox", "__init__"))])


def test_the_reference_lists_every_command_and_public_name_and_no_other():
    listed = {}
    for section in (manual.DOCS / "reference.md").read_text().split("\n## ")[1:]:
        first_cells = " ".join(re.findall(r"^\| \[(.*?)\]\(", section, re.MULTILINE))
        listed[section.partition("\n")[0].strip("`")] = set(re.findall(r"`(.*?)`", first_cells))
    public = {name: set(import_module(name).__all__) for name in public_modules()}
    public["outbox.consumers.flask"] = {"flask_sessions"}
    public["outbox.testing"] |= {"outbox_events", "outbox_bind"}
    assert listed == {"Commands": commands(typer.main.get_command(app)), **public}


@pytest.mark.usefixtures("kafka")
def test_the_quickstart_ends_in_an_invoice(empty_settings, tmp_path):
    manual.save(tmp_path, "quickstart.md")
    # The broker is shared with other tests, which use the same names.
    for file in tmp_path.glob("shop/*.py"):
        file.write_text(re.sub(r'(?<!= )"(orders|billing)"', r'"quickstart-\1"', file.read_text()))
    script = "".join(manual.blocks(manual.DOCS / "quickstart.md", "console"))
    *steps, last = [line.split() for line in re.findall(r"^\$ ([^#\n]*)", script, re.MULTILINE)]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": environment(empty_settings, PATH=path)}

    def invoices():
        with database.connect(empty_settings) as connection:
            return connection.execute("SELECT order_id, total FROM invoices").fetchall()

    for step in steps:
        subprocess.run(step, check=True, timeout=120, **options)
    with subprocess.Popen(last, **options) as consumer:
        try:
            assert wait_until(invoices) == [(1, 42)]
        finally:
            consumer.terminate()
    assert consumer.returncode == 0


class Provider:
    """It asks for patience, and then takes the money and loses the answer."""

    def __init__(self):
        self.calls, self.charges = 0, []

    def find(self, reference):
        return [each for each in self.charges if each[0] == reference]

    def charge(self, total, *, reference, timeout, retries):
        self.calls += 1
        if total < 0:
            return SimpleNamespace(status=402)
        if self.calls == 1:
            return SimpleNamespace(status=429, retry_after=3600)
        self.charges.append((reference, total))
        return SimpleNamespace(status=504, raise_for_status=Mock(side_effect=TimeoutError))

    def balance(self):
        return 1000 - sum(total for _, total in self.charges)


@pytest.fixture
def shop(settings, tmp_path, monkeypatch):
    """The app of the quickstart and of the patterns, imported."""
    manual.save(tmp_path, "quickstart.md", "patterns.md")
    monkeypatch.setenv("OUTBOX_DATABASE_URL", settings.database_url)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "shop/__init__.py").touch()
    shop = import_module("shop")
    shop.provider = Provider()
    for file in tmp_path.glob("shop/[a-z]*.py"):
        import_module(f"shop.{file.stem}")
    shop.db.Base.metadata.create_all(shop.db.engine)
    yield shop
    shop.db.engine.dispose()
    REGISTRY.unregister(shop.payments.credit)
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
        del sys.modules[name]


def test_the_patterns_do_what_their_page_says(shop):
    with shop.db.SessionLocal() as session, watch(session) as events:
        order, declined = shop.orders.place_order(session, 42), shop.orders.place_order(session, -1)
        session.delete(declined)
        report = events.deliver(shop.search.search, shop.payments.payments, raises=False)
        assert shop.search.index == {(None, order.id): 42}
        assert [total for _, total in shop.provider.charges] == [42]
        assert [event.data["total"] for event in report.dead] == [-1]

        session.add_all(shop.db.Order(total=1) for _ in range(249))
        outbox.record(session, "provider-checks", {})
        outbox.record(session, "backfills", {"after": 0})
        events.deliver(shop.payments.payments, shop.backfill.backfill, twice=True)
        assert REGISTRY.get_sample_value("provider_credit") == 958
        assert (len(events.recorded("backfills")), session.query(shop.db.Invoice).count()) == (3, 250)
