"""Run the relay and the dashboard, and start the consumers again whenever their code changes."""

import logging
import os
import secrets
import sys
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psycopg
import watchfiles

from outbox import migrations
from outbox.console import options
from outbox.console.dashboard.server import serve
from outbox.console.dev import servers
from outbox.console.dev.child import Child, Orders
from outbox.console.dev.servers import Servers
from outbox.console.dev.topics import TopicMaker
from outbox.console.interrupts import until_interrupted
from outbox.db.connection import DatabaseConnection
from outbox.errors import OutboxError
from outbox.lifecycle import in_background
from outbox.relay import Relay
from outbox.settings import Settings, configure, current

log = logging.getLogger("outbox.dev")

LOOK_EVERY_MS = 500
RELAY_STOP_SECONDS = 15

_WAITING_TOPICS = "SELECT topic FROM {schema}.pending_topics"


def run(names: list[str], flags: dict[str, Any], port: int, folders: list[Path]) -> None:
    """Until a signal. It raises if the relay, the dashboard or a throwaway server fails, but not if a consumer does."""
    with until_interrupted(), ExitStack() as stack:
        started = stack.enter_context(servers.started(options.start(**flags)))
        session = Session(names, flags | started.urls, started)
        stack.callback(session.stop)
        changes = _changes(folders)
        next(changes)  # the watcher starts here, so no edit after the consumers' first import is missed
        session.start(port)
        for paths in changes:
            session.check()
            if paths:
                session.reload(paths)


def _changes(folders: list[Path]) -> Iterator[list[Path]]:
    """The files that have changed, or an empty list after each short while in which none has."""
    for changes in watchfiles.watch(
        *folders,
        watch_filter=watchfiles.PythonFilter(extra_extensions=[".toml"]),
        rust_timeout=LOOK_EVERY_MS,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    ):
        yield sorted({Path(path) for _, path in changes})


class Session:
    def __init__(self, names: list[str], flags: dict[str, Any], started: Servers) -> None:
        self._names, self._flags, self._servers = names, flags, started
        self._settings = self._read_settings()
        # The servers stay the same for the whole session, whatever is edited.
        self._flags |= {name: getattr(self._settings, name) for name in ("database_url", "bootstrap_servers", "schema")}
        self._topics = TopicMaker(self._settings) if started.has_admin_api else None
        self._child, self._relay = Child(), Relay(self._settings)
        self._relaying: Future[None] | None = None

    def start(self, port: int) -> None:
        for name in migrations.migrate(self._settings):
            log.info("Applied %s.", name)
        self._start_relay()
        # With no token, the dashboard would hide payloads and have no buttons.
        if not (token := self._settings.dashboard_token):
            print(f"The dashboard's token for this run is {(token := secrets.token_urlsafe(24))}", flush=True)
        with_token = self._settings.model_copy(update={"dashboard_token": token})
        self._dashboard = in_background(lambda: serve(with_token, "127.0.0.1", port), "outbox-dashboard")
        self._start_consumers()

    def check(self) -> None:
        self._servers.check()
        for service in (self._relaying, self._dashboard):
            if service and service.done():
                service.result()
        if self._child.has_ended():
            log.error("The consumers have stopped. They start again when a file changes.")
        if self._topics:
            self._topics.ensure(self._waiting_topics())

    def reload(self, paths: list[Path]) -> None:
        log.info("Reloading, because %a has changed.", os.path.relpath(paths[0]))
        if any(path.suffix == ".toml" for path in paths):
            try:
                relay = Relay(self._read_settings())
            except OutboxError as error:
                log.error("The relay keeps its old settings. %s", error)
            else:
                self._stop_relay()
                self._relay = relay
                self._start_relay()
        self._start_consumers()

    def stop(self) -> None:
        self._relay.stop()
        self._child.stop()
        self._stop_relay()

    def _read_settings(self) -> Settings:
        configure(**self._flags)
        return current()

    def _start_relay(self) -> None:
        if self._topics:
            self._topics.ensure(schedule.topic for schedule in self._relay.schedules.values())
        # The relay and the consumers would both want that port.
        self._relay.settings = self._relay.settings.model_copy(update={"metrics_port": None})
        self._relaying = in_background(self._relay.run, "outbox-relay")

    def _stop_relay(self) -> None:
        self._relay.stop()
        if self._relaying:
            wait([self._relaying], RELAY_STOP_SECONDS)

    def _start_consumers(self) -> None:
        """Under manage.py the database is a function of Django's settings, so the child is given what it returns."""
        if not self._names:
            return
        settings = {name: str(value) for name, value in self._flags.items() if isinstance(value, str | Path)}
        has_django = "django.apps" in sys.modules and sys.modules["django.apps"].apps.ready
        if has_django and "database_url" not in settings:
            settings["database_url"] = self._settings.require("database_url")
        self._child.start(Orders(self._names, settings, self._topics is not None, sys.path if has_django else None))

    def _waiting_topics(self) -> list[str]:
        """A topic that no consumer here reads is known only once an event is recorded for it."""
        with (
            suppress(psycopg.Error, OutboxError),
            DatabaseConnection(self._settings) as connection,
        ):
            return [topic for (topic,) in connection.rows(_WAITING_TOPICS)]
        return []
