"""Place orders, kill the consumer and the relay midway, and print each step as it happens."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from sys import executable

from sqlalchemy import Engine, text
from sqlalchemy.orm import Session
from tenacity import Retrying, retry_if_not_result, stop_after_delay, wait_fixed

import outbox
from outbox import migrations
from outbox.console.demo import counts, shop
from outbox.console.sandbox import Sandbox, sandbox
from outbox.console.sandbox.process import Process, Workspace
from outbox.db import database
from outbox.errors import OutboxError

CUSTOMERS = 20
ROLL_BACK_EVERY = 10
PATIENCE_SECONDS = 120

_PENDING = "SELECT count(*) FROM outbox.pending"
_INVOICES = "SELECT count(*) FROM invoices"
_BLOCKED_MARKS = "FROM pg_locks WHERE relation = 'outbox.sent_batches'::regclass AND NOT granted"


def run() -> bool:
    """Return whether the counts agree."""
    print("Starting a throwaway PostgreSQL and Kafka.", flush=True)
    with sandbox(brief=True) as services, _shop(services) as engine, ExitStack() as stack:
        workspace = stack.enter_context(closing(Workspace("demo")))
        relay = Process("Relay", [executable, "-m", "outbox", "relay"], workspace)
        billing = Process("Consumer", [executable, "-m", "outbox", "consume", f"{shop.__name__}:billing"], workspace)
        for process in (relay, billing):
            stack.callback(process.stop)
        Scenario(engine, services.bootstrap_servers, relay, billing).run()
        with Session(engine) as session:
            counted = counts.take(session, services.bootstrap_servers)
    print()
    for name, number in counted.totals().items():
        print(f"  {name:<21}{number:>5}")
    print("\n" + ("\n".join(counted.faults()) or "Every committed order has one invoice, in each customer's order."))
    return not counted.faults()


@contextmanager
def _shop(services: Sandbox) -> Iterator[Engine]:
    """Point this process and its children at the sandbox, whatever settings the user has."""
    for name in [name for name in os.environ if name.upper().startswith("OUTBOX_")]:
        del os.environ[name]
    os.environ.update(
        OUTBOX_CONFIG=os.devnull,
        OUTBOX_DATABASE_URL=services.database_url,
        OUTBOX_BOOTSTRAP_SERVERS=services.bootstrap_servers,
    )
    settings = outbox.configure()
    migrations.migrate(settings)
    engine = database.engine(settings)
    try:
        shop.Base.metadata.create_all(engine)
        yield engine
    finally:
        engine.dispose()


class Scenario:
    def __init__(self, engine: Engine, bootstrap_servers: str, relay: Process, billing: Process) -> None:
        self._engine, self._servers, self._relay, self._billing = engine, bootstrap_servers, relay, billing
        self._placed = 0

    def run(self) -> None:
        self._relay.start()
        print(f"Placing orders. Every {ROLL_BACK_EVERY}th is rolled back after its event is recorded.", flush=True)
        self._place(400)
        self._wait("the relay to publish", lambda: not self._scalar(_PENDING))

        self._billing.start()
        self._wait("the first invoices", lambda: self._scalar(_INVOICES))
        self._billing.stop()
        print(f"Killed the consumer with SIGKILL, after {self._scalar(_INVOICES)} invoices.", flush=True)
        self._billing.start()

        self._kill_relay_before_it_marks()
        print("Killed the relay with SIGKILL, between publishing events and marking them sent.", flush=True)
        self._relay.start()

        self._place(500)
        print("Waiting for the new relay to get the lease, and the new consumer its partitions.", flush=True)
        self._wait("the relay to publish", lambda: not self._scalar(_PENDING))
        self._wait("the consumer to finish", lambda: not counts.lag(self._servers, shop.billing.name))

    def _place(self, orders: int) -> None:
        for _ in range(orders):
            self._placed += 1
            with Session(self._engine) as session:
                shop.place_order(session, customer=self._placed * 7 // 3 % CUSTOMERS, total=self._placed)
                if self._placed % ROLL_BACK_EVERY:
                    session.commit()

    def _kill_relay_before_it_marks(self) -> None:
        with self._engine.begin() as connection:
            connection.execute(text("LOCK TABLE outbox.sent_batches"))
            self._place(100)
            self._wait("the relay to publish", lambda: self._scalar(f"SELECT count(*) {_BLOCKED_MARKS}"))
            self._relay.stop()
            connection.execute(text(f"SELECT pg_terminate_backend(pid, 5000) {_BLOCKED_MARKS}"))

    def _scalar(self, query: str) -> object:
        with self._engine.connect() as connection:
            return connection.scalar(text(query))

    def _wait(self, what: str, done: Callable[[], object]) -> None:
        def give_up(_: object) -> None:
            raise OutboxError(f"The demo waited {PATIENCE_SECONDS} s for {what}.")

        Retrying(
            retry=retry_if_not_result(bool),
            wait=wait_fixed(0.05),
            stop=stop_after_delay(PATIENCE_SECONDS),
            retry_error_callback=give_up,
        )(done)
