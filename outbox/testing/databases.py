"""The test's database, in the forms that a consumer needs it."""

from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING

from sqlalchemy import Connection, Engine

from outbox.consumers.event_loop import EventLoop
from outbox.consumers.storage.store import Store
from outbox.db import database
from outbox.settings import Settings, current
from outbox.testing.borrowed import BorrowedStore, Loop

if TYPE_CHECKING:
    from outbox.testing.django_bind import DjangoBind


class DeliveryDatabase:
    """`place` is the connection that has the test's transaction, or its engine. `loop` is the test's, if it has one."""

    def __init__(self, place: Connection | Engine, loop: Loop | None, django: "DjangoBind | None") -> None:
        self.django = django
        self._place, self._resources, self.loop = place, ExitStack(), EventLoop(loop)
        self._resources.callback(self.loop.close)
        if isinstance(place, Connection):
            self.store: Store = BorrowedStore(place, current(), loop)
        elif loop is None:
            self.store = Store(place, current())
        else:  # plain handlers need a synchronous engine
            self.store = Store(database.engine(_settings_for(place)), current())
            self._resources.callback(self.store.engine.dispose)

    @cached_property
    def async_engine(self) -> Engine:
        """The synchronous side of the engine that async handlers use."""
        if isinstance(self._place, Connection):
            return self.store.engine
        if self._place.dialect.is_async:
            return self._place
        engine = database.async_engine(_settings_for(self._place)).sync_engine
        self._resources.callback(self.loop.call, engine.dispose)
        return engine

    def close(self) -> None:
        self._resources.close()


def _settings_for(engine: Engine) -> Settings:
    return current().model_copy(update={"database_url": engine.url.render_as_string(hide_password=False)})
