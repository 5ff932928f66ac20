"""What a consumer needs from Django, in the terms of `outbox.consumers.transactions.interface`."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections as django_connections
from sqlalchemy import Engine

from outbox.consumers.event_loop import EventLoop
from outbox.consumers.handlers import Handler
from outbox.consumers.storage import store
from outbox.consumers.transactions.interface import ExternalCalls, HandlerTransaction, Result, Transactions
from outbox.db.database import engine
from outbox.django import database
from outbox.django.connections import Connections
from outbox.django.transaction import DjangoTransaction
from outbox.errors import ConfigurationError
from outbox.settings import Settings


class DjangoBackend:
    takes_session = False

    def __init__(self, alias: str) -> None:
        self.alias = alias

    def check(self, handler: Handler) -> None:
        if handler.is_transactional and handler.is_async:
            raise ConfigurationError(
                f"Cannot register {handler.name} with @{handler.kind}: it is async, and Django has no transactions in "
                "async code. Make it a plain def, or use @external."
            )

    @contextmanager
    def open(
        self, settings: Settings, handlers: Iterable[Handler], connections: int, loop: EventLoop
    ) -> Iterator[Transactions]:
        """The consumer's own statements have connections of their own, so they never wait for Django's pool."""
        ours = engine(database.settings_for(self.alias, settings), pool_size=store.CONNECTIONS, max_overflow=1)
        try:
            with closing(Connections(self.alias)) as theirs:
                yield DjangoTransactions(ours, theirs)
        finally:
            ours.dispose()


class DjangoTransactions:
    def __init__(self, engine: Engine, connections: Connections) -> None:
        self.engine, self._connections = engine, connections
        self.external = _ExternalCalls(connections)

    def run(self, handler: Handler, work: Callable[[HandlerTransaction], Result]) -> Result:
        with (
            self._connections.as_request(),
            self._connections.lent() as wrapper,
            DjangoTransaction(wrapper, self._connections, self.engine) as transaction,
        ):
            return work(transaction)


class _ExternalCalls(ExternalCalls):
    """Django closes broken and old connections only around a request, so each call is treated as one."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    def around(self) -> AbstractContextManager[object]:
        return self._connections.outside_transaction()

    async def awaited(self, call: Awaitable[object]) -> object:
        """As under ASGI, the call's `sync_to_async` code, and so its queries, get a thread that ends with it."""
        async with ThreadSensitiveContext():
            stack = ExitStack()
            stack.callback(django_connections.close_all)
            try:
                await sync_to_async(partial(stack.enter_context, self.around()))()
                return await call
            finally:
                await sync_to_async(stack.close)()
