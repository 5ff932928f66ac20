"""Erase what the tables hold of one key's events, and keep those events from ever being published or handled."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from sqlalchemy import Engine, exc

from outbox.consumers.controls.erasure import clearing, finding, settling
from outbox.consumers.controls.erasure.finding import Erasure
from outbox.consumers.controls.pausing import WAIT_SECONDS
from outbox.consumers.storage.operating import opened_store
from outbox.errors import OutboxError, sqlstate
from outbox.message import Key, is_topic, key_bytes

_CONTENTION = ("40P01", "55P03")  # a deadlock, and a lock timeout


def erase(
    topic: str,
    key: Key,
    *,
    discard: bool = False,
    confirm: Callable[[Erasure], bool] | None = None,
    dry_run: bool = False,
    wait: float = WAIT_SECONDS,
    who: str | None = None,
    engine: Engine | None = None,
) -> Erasure:
    """Remove the key, payloads, headers and error texts of the key's events so far. Kafka keeps its own copies.

    If any of them is still to be published or handled, it raises unless `discard` is set. `confirm` is shown what has
    been found, and decides in its place. Events that are recorded meanwhile are left alone.

    It returns once the relay has dropped its copies, and the database handlers that were running have ended. If that
    takes over `wait` seconds it raises. It is safe to call again, also after a kill.
    """
    if not is_topic(topic):
        raise OutboxError(f"{topic!r} is not a topic's name.")
    raw_key = key_bytes(key)
    with opened_store(engine) as store:
        found = finding.find(store, topic, raw_key)
        erasure = found.erasure
        if dry_run or (confirm and not confirm(erasure)):
            return erasure
        if erasure.unfinished and not (discard or confirm):
            raise OutboxError(
                f"Nothing was erased, because {len({it.id for it in erasure.unfinished}):,} of the key's events are "
                "still to be published or handled. Let them finish, or pass discard=True to give them up."
            )
        deadline = time.monotonic() + wait
        _despite_contention(partial(clearing.clear_untraceable, store), deadline)
        _despite_contention(partial(clearing.clear, store, found, who), deadline)
        if wait:
            settling.wait(store, deadline)
    return replace(erasure, is_done=True)


def _despite_contention(step: Callable[[], None], deadline: float) -> None:
    while True:
        try:
            return step()
        except exc.DBAPIError as error:
            if sqlstate(error) not in _CONTENTION:
                raise
            if time.monotonic() >= deadline:
                raise OutboxError(
                    "The key is not erased, because another transaction is using its rows, such as a handler that is "
                    "retrying one of its events. Erase again, or with a longer wait."
                ) from None
