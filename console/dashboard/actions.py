"""Replays and discards. They run on threads of their own, so they outlive the request that started them."""

import logging
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Literal

from sqlalchemy import Engine

from outbox.console.dashboard.filters import RELAY, Filter
from outbox.consumers import dead_letters
from outbox.db import database
from outbox.errors import OutboxError

log = logging.getLogger("outbox.dashboard")

AT_ONCE = 4
REMEMBERED = 50
LAST_STEP_SECONDS = 3

Verb = Literal["replay", "discard"]


@dataclass(eq=False)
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
    error: str | None = None
    observer: dead_letters.Observer = field(default_factory=dead_letters.Observer)
    ended: threading.Event = field(default_factory=threading.Event)

    @property
    def done(self) -> int:
        """The letters that it has changed itself. Somebody else may have got to others first."""
        return len(self.observer.changed)

    def ids_by_owner(self) -> dict[str, list[str]]:
        ids = defaultdict(list)
        for consumer, event_id in self.observer.changed.copy():
            ids[consumer or RELAY].append(event_id)
        return ids

    def run(self, engine: Engine) -> None:
        act = partial(dead_letters.replay, rate=self.rate) if self.verb == "replay" else dead_letters.discard
        for each in self.filters:
            act(engine=engine, observer=self.observer, who=self.who, **each.selection(True, self.until))


class ActionRunner:
    """Each step goes into the database's log of actions. The filter, which can name a key, goes only to the logger."""

    def __init__(self, engine: Engine, changed: Callable[[], object]) -> None:
        self._engine, self._changed = engine, changed
        self.latest: list[Action] = []

    @property
    def running(self) -> list[Action]:
        return [action for action in self.latest if action.state == "running"]

    def find(self, action_id: str) -> Action | None:
        return next((it for it in self.latest if it.id == action_id), None)

    def has_started(self, verb: Verb, filters: tuple[Filter, ...], until: datetime) -> bool:
        """Whether this confirmation has been acted on. A double click sends it twice."""
        asked = verb, [each.conditions for each in filters], until
        return any((it.verb, [each.conditions for each in it.filters], it.until) == asked for it in self.latest)

    def start(self, action: Action) -> None:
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
        """It waits for the step that is being written, so that the next page has the final count."""
        if (action := self.find(action_id)) and action.state == "running":
            log.warning("Action %s: %s asked to stop it.", action.id, who)
            _end([action])

    def close(self) -> None:
        _end(self.running)

    def _run(self, action: Action) -> None:
        state: Literal["done", "stopped", "failed"]
        try:
            action.run(self._engine)
            state = "stopped" if action.observer.stop.is_set() and action.done < action.total else "done"
        except Exception as error:
            known = isinstance(error, OutboxError) or database.is_database_error(error)
            state, action.error = "failed", database.describe(error) if known else type(error).__name__
        reason = f" ({action.error})" if action.error else ""
        log.warning(
            "Action %s: %s%s, after %d of %d dead letters.", action.id, state, reason, action.done, action.total
        )
        self._changed()
        action.state = state
        action.ended.set()


def _end(actions: list[Action]) -> None:
    for action in actions:
        action.observer.stop.set()
    deadline = time.monotonic() + LAST_STEP_SECONDS
    for action in actions:
        action.ended.wait(max(0, deadline - time.monotonic()))
