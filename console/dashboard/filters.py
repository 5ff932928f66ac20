"""The conditions on dead letters and held keys, as they travel in a page's address."""

import re
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Self, cast

from starlette.datastructures import ImmutableMultiDict

from outbox import timing
from outbox.consumers.dead_letters.letters import Selection, State
from outbox.errors import OutboxError

RELAY = "(relay)"  # stands where a consumer's name would, and no such name has brackets

Parameters = ImmutableMultiDict[str, Any]


@dataclass(frozen=True)
class Filter:
    state: State = "dead"
    owner: str | None = None  # a consumer, or RELAY
    topic: str | None = None
    type: str | None = None
    key: str | None = None
    key_sha256: str | None = None  # in hexadecimal, for a key that an address cannot hold
    error: str | None = None
    error_class: str | None = None
    cause: str | None = None
    since: str | None = None
    id: tuple[str, ...] = ()
    replay: str | None = None  # the id of an action, for the letters that it has replayed
    replayed: tuple[str, ...] = ()  # their ids, which only that action knows

    @classmethod
    def of(cls, given: Parameters) -> Self:
        names = ("owner", "topic", "type", "error", "error_class", "cause", "since", "replay")
        texts = {name: text(given, name) for name in names}
        if texts["since"] and not isinstance(timing.span_of(texts["since"]), timedelta):
            raise OutboxError(f"The age must be {timing.SPAN_HINT}.")
        state = cast(State, text(given, "state") or "dead")
        if (digest := text(given, "key_sha256")) and not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise OutboxError("That is not the digest of a key. Follow the key's link again.")
        key, ids = str(given.get("key", "")).strip() or None, tuple(given.getlist("id"))
        return cls(state, **texts, key=key, key_sha256=digest, id=ids, replayed=())

    @property
    def relay(self) -> bool:
        return self.owner == RELAY

    @property
    def consumer(self) -> str | None:
        return None if self.relay else self.owner

    @property
    def key_bytes(self) -> bytes | None:
        return None if self.key is None else self.key.encode()

    @property
    def key_digest(self) -> bytes | None:
        return bytes.fromhex(self.key_sha256) if self.key_sha256 else None

    @property
    def conditions(self) -> dict[str, Any]:
        """Those that are given, apart from the state."""
        return {name: value for name, value in vars(self).items() if value and name not in ("state", "replayed")}

    def query(self, **changes: Any) -> dict[str, Any]:
        return {"state": None if self.state == "dead" else self.state} | self.conditions | changes

    def selection(self, reveal: bool, until: datetime | None) -> Selection:
        """A search of hidden text would give it away a letter at a time, so then `error` sees only the class."""
        return Selection(
            ids=self.replayed if self.replay else self.id or None,
            consumer=self.consumer,
            relay=self.relay,
            topic=self.topic,
            type=self.type,
            key=self.key,
            key_sha256=self.key_digest,
            error=self.error if reveal else None,
            error_class=self.error_class if reveal else self.error or self.error_class,
            cause=self.cause,
            since=cast(timedelta | None, timing.span_of(self.since)),
            until=until,
        )


def of_ticks(ticks: list[str]) -> tuple[Filter, ...]:
    """A tick is an owner and an id, because one event can be dead for several consumers."""
    ids = defaultdict(list)
    for tick in dict.fromkeys(ticks):
        owner, _, event_id = tick.partition(" ")
        ids[owner].append(event_id)
    return tuple(Filter(owner=owner, id=tuple(each)) for owner, each in ids.items() if owner)


def text(given: Parameters, name: str) -> str | None:
    value = str(given.get(name) or "").strip()
    if "\0" in value or len(value) > 2_000:
        raise OutboxError(f"The {name} is too long, or has a NUL character. Nothing can match it.")
    return value or None
