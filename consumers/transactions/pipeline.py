"""Send several statements in one round trip, with their values bound.

psycopg's own pipeline mode waits for the answer to BEGIN, so this drives libpq's, on psycopg's connection.
"""

import selectors
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import TransactionStatus
from psycopg.pq.abc import PGconn, PGresult

from outbox.db import libpq
from outbox.db.libpq import Driver

_IS_SUPPORTED = psycopg.Pipeline.is_supported()
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # the default costs a descriptor each time


def suits(driver: object) -> bool:
    """A subclass or a wrapper may count on seeing every statement."""
    return _IS_SUPPORTED and type(driver) is psycopg.Connection


def query(driver: Driver, statement: str, values: Mapping[str, object], *, then: Sequence[str]) -> list[Any]:
    """Begin a transaction unless one is open, run the statement and `then` others, and return the first's rows."""
    pgconn, adapter, encoding = driver.pgconn, Transformer(driver), driver.info.encoding
    numbered, names = libpq.numbered(statement)
    dumped = [adapter.get_dumper(values[name], PyFormat.TEXT).dump(values[name]) for name in names]
    commands = [(numbered, dumped), *[(command, []) for command in then]]
    if pgconn.transaction_status == TransactionStatus.IDLE:
        commands.insert(0, (_begin(driver.isolation_level, driver.read_only, driver.deferrable), []))
    encoded = [(command.encode(encoding), bound) for command, bound in commands]
    try:
        results = _exchange(pgconn, encoded)
    except BaseException:
        driver.close()  # it may be half-way through the pipeline
        raise
    for result in results:
        libpq.checked(driver, result)
    return libpq.rows(driver, results[-1 - len(then)])


def script(driver: Driver, commands: str) -> None:
    """None of the commands runs after one that fails."""
    libpq.checked(driver, driver.pgconn.exec_(commands.encode()))


def _exchange(pgconn: PGconn, commands: Sequence[tuple[bytes, Any]]) -> list[PGresult]:
    pgconn.enter_pipeline_mode()
    for command, bound in commands:
        pgconn.send_query_params(command, bound)
    pgconn.pipeline_sync()
    while pgconn.flush():
        _wait(pgconn, selectors.EVENT_READ | selectors.EVENT_WRITE)
    results: list[PGresult] = []
    for _ in commands:
        while (result := _next_result(pgconn)) is not None:
            results.append(result)
    _next_result(pgconn)  # the answer to the sync
    pgconn.exit_pipeline_mode()
    return results


def _next_result(pgconn: PGconn) -> PGresult | None:
    """`get_result` would wait by itself, but with the GIL, so a claim could wait for ever on a neighbouring thread."""
    while pgconn.is_busy():
        _wait(pgconn, selectors.EVENT_READ)
    return pgconn.get_result()


def _wait(pgconn: PGconn, events: int) -> None:
    with _Selector() as selector:
        selector.register(pgconn.socket, events)
        selector.select()
    pgconn.consume_input()


@cache
def _begin(level: psycopg.IsolationLevel | None, read_only: bool | None, deferrable: bool | None) -> str:
    modes = [
        f"ISOLATION LEVEL {level.name.replace('_', ' ')}" if level else "",
        {None: "", True: "READ ONLY", False: "READ WRITE"}[read_only],
        {None: "", True: "DEFERRABLE", False: "NOT DEFERRABLE"}[deferrable],
    ]
    return " ".join(["BEGIN", *filter(None, modes)])
