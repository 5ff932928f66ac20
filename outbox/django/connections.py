"""Django's connections for a consumer's calls.

Django keeps a connection for each thread. A consumer can have a hundred threads, any of which may run a database
handler next, but only a few such calls at once. So we keep the connections, and lend one to a thread for each call.
"""

from collections import ChainMap, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from django.db import Error, connections

from outbox.django import database

Wrapper = Any  # Django's DatabaseWrapper, which is what `django.db.connections` holds


class Connections:
    def __init__(self, alias: str) -> None:
        self.alias = alias
        self._idle: deque[Wrapper] = deque()
        self._is_closed = False

    @contextmanager
    def lent(self) -> Iterator[Wrapper]:
        """In this block, `django.db.connections[alias]` on this thread is one of ours. It may not have connected."""
        wrapper = self._take() or self._new()
        own, connections[self.alias] = connections[self.alias], wrapper
        try:
            yield wrapper
        finally:
            connections[self.alias] = own
            self._take_back(wrapper)

    @contextmanager
    def as_request(self) -> Iterator[None]:
        """Afterwards, treat the thread's own connections as Django does at the end of a request."""
        try:
            yield
        finally:
            for wrapper in connections.all(initialized_only=True):
                _end_request(wrapper)

    def outside_transaction(self) -> AbstractContextManager[object]:
        return self.as_request()

    def close(self) -> None:
        self._is_closed = True
        while wrapper := self._take():
            with suppress(Error):
                wrapper.close()

    def _take(self) -> Wrapper | None:
        with suppress(IndexError):
            return self._idle.pop()
        return None

    def _new(self) -> Wrapper:
        wrapper: Wrapper = database.checked(self.alias)
        given = wrapper.settings_dict
        overrides: dict[str, object] = {"AUTOCOMMIT": True}  # or atomic() would leave the COMMIT to the application
        if given["CONN_MAX_AGE"] == 0 and not given["OPTIONS"].get("pool"):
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


def _end_request(wrapper: Wrapper) -> None:
    """Empty the query log that DEBUG keeps. Close a connection that is broken or old, or give it back to its pool."""
    wrapper.queries_log.clear()
    with suppress(Error):
        wrapper.close_if_unusable_or_obsolete()
