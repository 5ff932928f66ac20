"""Django's connections for a consumer's calls.

Django keeps a connection for each thread. A consumer can have a hundred threads, any of which may run a database
handler next, but only a few such calls at once. So we keep the connections, and lend one to a thread for each call.
"""

from collections import ChainMap, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

from django.db import Error, InterfaceError, OperationalError, connections

from outbox.consumers.processing.errors import HandlerFailed
from outbox.consumers.transactions.checkout import READ_ONLY
from outbox.db.urls import NETWORK_TIMEOUTS
from outbox.django import database
from outbox.errors import sqlstate

Wrapper = Any  # Django's DatabaseWrapper, which is what `django.db.connections` holds


class Connections:
    def __init__(self, alias: str) -> None:
        self.alias = alias
        self._idle: deque[Wrapper] = deque()
        self._is_closed = False
        self._outages = 0  # how many calls have failed in a way that suggests a restart or a failover
        self._outages_seen: WeakKeyDictionary[Wrapper, int] = WeakKeyDictionary()  # when each one's last call began

    @contextmanager
    def lent(self) -> Iterator[Wrapper]:
        """In this block, `django.db.connections[alias]` on this thread is one of ours. It may not have connected."""
        wrapper = self._take() or self._new()
        self._begin_request(wrapper)
        own, connections[self.alias] = connections[self.alias], wrapper
        try:
            yield wrapper
        finally:
            connections[self.alias] = own
            self._take_back(wrapper)

    @contextmanager
    def as_request(self) -> Iterator[None]:
        """Treat the thread's own connections as Django does before and after a request."""
        for wrapper in connections.all(initialized_only=True):
            self._begin_request(wrapper)
        try:
            yield
        finally:
            for wrapper in connections.all(initialized_only=True):
                _end_request(wrapper)

    @contextmanager
    def noting_outages(self) -> Iterator[None]:
        """If the block finds its server gone or read-only, every connection is replaced before its next call.

        Otherwise an event's retries could meet one dead connection after another, on different threads, and use up its
        attempts. And Django would keep one to a server that only reads, since that passes its health check.
        """
        try:
            yield
        except Exception as error:
            if _suggests_outage(error.error if isinstance(error, HandlerFailed) else error):
                self._outages += 1
            raise

    @contextmanager
    def outside_transaction(self) -> Iterator[None]:
        with self.as_request(), self.noting_outages():
            yield

    def close(self) -> None:
        self._is_closed = True
        while wrapper := self._take():
            with suppress(Error):
                wrapper.close()

    def _begin_request(self, wrapper: Wrapper) -> None:
        """A connection can grow too old while it is idle, and a server or a proxy may have dropped it by then."""
        outages = self._outages
        with suppress(Error):
            if self._outages_seen.get(wrapper, 0) != outages:
                self._outages_seen[wrapper] = outages
                wrapper.close()
            wrapper.close_if_unusable_or_obsolete()

    def _take(self) -> Wrapper | None:
        with suppress(IndexError):
            return self._idle.pop()
        return None

    def _new(self) -> Wrapper:
        wrapper: Wrapper = database.checked(self.alias)
        given = wrapper.settings_dict
        overrides: dict[str, object] = {"AUTOCOMMIT": True}  # or atomic() would leave the COMMIT to the application
        if not given["OPTIONS"].get("pool"):  # a pool is shared with the rest of the application
            overrides["OPTIONS"] = {**NETWORK_TIMEOUTS, **given["OPTIONS"]}  # no timeout of ours covers the claim
            if given["CONN_MAX_AGE"] == 0:
                overrides["CONN_MAX_AGE"] = None  # Django's default would make a new connection for every event
        wrapper.settings_dict = ChainMap(overrides, given)
        wrapper.inc_thread_sharing()
        return wrapper

    def _take_back(self, wrapper: Wrapper) -> None:
        _end_request(wrapper)
        if not wrapper.in_atomic_block:  # one that was closed inside atomic() refuses to connect again
            self._idle.append(wrapper)
        if self._is_closed:  # a call can outlast the consumer
            self.close()


def _suggests_outage(error: BaseException) -> bool:
    """A connection that breaks without a word from the server gives no SQLSTATE."""
    if code := sqlstate(error):
        return isinstance(error, Error) and code.startswith(("08", "57P", READ_ONLY))
    return isinstance(error, OperationalError | InterfaceError)


def _end_request(wrapper: Wrapper) -> None:
    """Empty the query log that DEBUG keeps. Close a connection that is broken or old, or give it back to its pool."""
    wrapper.queries_log.clear()
    with suppress(Error):
        wrapper.close_if_unusable_or_obsolete()
