"""Share each read among all the open pages, so that the load on the database does not grow with their number."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from outbox.pacing import Pacer

# Each thread uses one connection. They are our own, so that reads that hang cannot use up the application's threads.
READERS = 4
READING_SHARE = 0.2  # after a slow read, the next waits five times as long as it took,
LONGEST_REST = 10.0  # up to this many seconds
USABLE_SECONDS = 15.0  # for how long the last answer may stand in while a read is repeated
GRACE_SECONDS = 0.3  # how long a page that has such an answer waits for the new one
ENTRIES = 100


class Answer(NamedTuple):
    value: Any
    at: float  # when the read ended, on the monotonic clock


@dataclass
class _Entry:
    pacer: Pacer
    earlier: Answer | None
    future: Future[Answer] = field(init=False)

    def read(self, work: Callable[[], object]) -> Answer:
        began = time.monotonic()
        try:
            self.earlier = Answer(work(), time.monotonic())
            return self.earlier
        except BaseException:
            self.earlier = None  # once a read has failed, an old answer would hide the outage
            raise
        finally:
            ended = time.monotonic()
            self.pacer.ran(ended, ended - began)  # the wait counts from the end


class Cache:
    """`get` is for the event loop's thread. `clear` is safe from any."""

    def __init__(self, fresh_seconds: float, longest_rest: float = LONGEST_REST) -> None:
        self._fresh_seconds, self._longest_rest = fresh_seconds, max(fresh_seconds, longest_rest)
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._readers = ThreadPoolExecutor(READERS, "outbox-dashboard")

    async def get(self, name: Hashable, work: Callable[[], object], patience: float) -> Answer:
        """While a slow read is repeated, its last answer stands in. Raises what `work` raised, or `TimeoutError`."""
        entry = self._entry(name, work)
        earlier = entry.earlier
        if earlier and time.monotonic() - earlier.at > USABLE_SECONDS:
            earlier = None
        deadline = time.monotonic() + (min(patience, GRACE_SECONDS) if earlier else patience)
        # Polled, because a future cannot drop a callback: one for each waiting page would pile up on a read that hangs.
        while not entry.future.done() and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        if entry.future.done() and not entry.future.cancelled():
            return entry.future.result()
        if earlier:
            return earlier
        raise TimeoutError

    def clear(self) -> None:
        self._entries = OrderedDict()

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)

    def _entry(self, name: Hashable, work: Callable[[], object]) -> _Entry:
        entries = self._entries
        entry = entries.get(name)
        if entry is None or (entry.future.done() and entry.pacer.is_due()):
            pacer = Pacer(self._fresh_seconds, share=READING_SHARE, longest=self._longest_rest)
            entry = entries[name] = _Entry(pacer, entry.earlier if entry else None)
            entry.future = self._readers.submit(entry.read, work)
        entries.move_to_end(name)
        if len(entries) > ENTRIES:
            entries.popitem(last=False)[1].future.cancel()
        return entry
