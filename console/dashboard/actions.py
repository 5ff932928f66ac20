"""Replays and discards. They run on threads of their own, so they outlive the request that started them."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Literal

from sqlalchemy import Engine

from outbox.console.dashboard.filters import Filter
from outbox.consumers import dead_letters
from outbox.db import database
from outbox.errors import OutboxError

log = logging.getLogger("outbox.dashboard")

AT_ONCE = 4
REMEMBERED = 50

Verb = Literal["replay", "discard"]


class _Stopped(Exception):
    pass


@dataclass
class Action:
    verb: Verb
    filters: tuple[Filter, ...]
    until: datetime  # of the count that was confirmed: what has died since is left alone
    total: int
    rate: float | None
    who: str
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    state: Literal["running", "done", "stopped", "failed"] = "running"
    done: int = 0
    blocked: int = 0
    error: str | None = None
    stopping: bool = False

    def run(self, engine: Engine) -> None:
        act = partial(dead_letters.replay, rate=self.rate) if self.verb == "replay" else dead_letters.discard
        for each in self.filters:
            before = self.done
            report = act(engine=engine, progress=partial(self._advance, before), **each.selection(True, self.until))
            self.done, self.blocked = before + report.changed, self.blocked + report.blocked

    def _advance(self, before: int, done: int, total: int) -> None:
        self.done = before + done
        if self.stopping:
            raise _Stopped


class ActionRunner:
    """Only the log keeps a lasting record of actions. They go there at WARNING, which the default level lets in."""

    def __init__(self, engine: Engine, changed: Callable[[], object]) -> None:
        self._engine, self._changed = engine, changed
        self.latest: list[Action] = []

    @property
    def running(self) -> list[Action]:
        return [action for action in self.latest if action.state == "running"]

    def start(self, action: Action) -> None:
        if any(
            (each.verb, each.filters, each.until) == (action.verb, action.filters, action.until)
            for each in self.running
        ):
            return  # a form that was sent twice would double the rate
        if len(self.running) >= AT_ONCE:
            raise OutboxError(f"{AT_ONCE} actions are running already. Wait for one, or stop it.")
        conditions = [each.conditions for each in action.filters]
        pace = f", at {action.rate:g} a second" if action.rate else ""
        log.warning(
            "Action %s: %s began to %s %d dead letters%s: %a.",
            action.id,
            action.who,
            action.verb,
            action.total,
            pace,
            conditions,
        )
        self.latest = [action, *(it for n, it in enumerate(self.latest) if n < REMEMBERED or it.state == "running")]
        threading.Thread(target=self._run, args=(action,), name="outbox-dashboard-action", daemon=True).start()

    def stop(self, action_id: str, who: str) -> None:
        for action in self.running:
            if action.id == action_id:
                log.warning("Action %s: %s asked to stop it.", action.id, who)
                action.stopping = True

    def close(self, seconds: float = 3) -> None:
        """Let each finish its step, and log how far it came."""
        for action in self.running:
            action.stopping = True
        deadline = time.monotonic() + seconds
        while self.running and time.monotonic() < deadline:
            time.sleep(0.02)

    def _run(self, action: Action) -> None:
        state: Literal["done", "stopped", "failed"] = "done"
        try:
            action.run(self._engine)
        except _Stopped:
            state = "stopped"
        except Exception as error:
            known = isinstance(error, OutboxError) or database.is_database_error(error)
            state, action.error = "failed", database.describe(error) if known else type(error).__name__
        reason = f" ({action.error})" if action.error else ""
        log.warning(
            "Action %s: %s%s, after %d of %d dead letters.", action.id, state, reason, action.done, action.total
        )
        self._changed()
        action.state = state
