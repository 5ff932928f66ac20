"""Send several statements in one round trip, with their values bound.

psycopg's own pipeline mode waits for the answer to BEGIN, so this drives libpq's, on psycopg's connection.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import psycopg
from psycopg import errors, generators
from psycopg.abc import PQGen
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGconn, PGresult

Driver = psycopg.Connection[Any]

_PLACEHOLDER = re.compile(r"%\((\w+)\)s")
_IS_SUPPORTED = psycopg.Pipeline.is_supported()


def suits(driver: object) -> bool:
    """A subclass or a wrapper may count on seeing every statement."""
    return _IS_SUPPORTED and type(driver) is psycopg.Connection


def query(driver: Driver, statement: str, values: Mapping[str, object], *, then: str) -> list[Any]:
    """Begin a transaction unless one is open, run the statement and `then` another, and return the first's rows."""
    link, adapter = driver.pgconn, Transformer(driver)
    numbered, names = _numbered(statement)
    dumped = adapter.dump_sequence([values[name] for name in names], [PyFormat.TEXT] * len(names))
    commands = [(numbered, dumped), (then, None)]
    if link.transaction_status == TransactionStatus.IDLE:
        commands.insert(0, (_begin(driver.isolation_level, driver.read_only, driver.deferrable), None))
    encoded = [(command.encode(adapter.encoding), bound) for command, bound in commands]
    with driver.lock:
        try:
            results = driver.wait(_exchange(link, encoded))
        except BaseException:
            driver.close()  # it may be half-way through the pipeline
            raise
    _check(driver, results)
    adapter.set_pgresult(results[-2])
    return adapter.load_rows(0, results[-2].ntuples, tuple)


def script(driver: Driver, commands: str) -> None:
    """None of the commands runs after one that fails."""
    with driver.lock:
        _check(driver, [driver.pgconn.exec_(commands.encode())])


def _exchange(link: PGconn, commands: Sequence[tuple[bytes, Any]]) -> PQGen[list[PGresult]]:
    link.enter_pipeline_mode()
    for command, bound in commands:
        link.send_query_params(command, bound)
    link.pipeline_sync()
    yield from generators.send(link)
    results: list[PGresult] = []
    for _ in commands:
        results += yield from generators.fetch_many(link)
    yield from generators.fetch_many(link)  # the answer to the sync
    link.exit_pipeline_mode()
    return results


def _check(driver: Driver, results: list[PGresult]) -> None:
    for result in results:
        if result.status == ExecStatus.FATAL_ERROR:
            if driver.closed:  # libpq's own errors have no SQLSTATE to choose a class by
                raise psycopg.OperationalError(result.get_error_message())
            raise errors.error_from_result(result, driver.info.encoding)


@cache
def _numbered(statement: str) -> tuple[str, list[str]]:
    names = _PLACEHOLDER.findall(statement)
    return _PLACEHOLDER.sub(lambda found: f"${names.index(found[1]) + 1}", statement), names


@cache
def _begin(level: psycopg.IsolationLevel | None, read_only: bool | None, deferrable: bool | None) -> str:
    modes = [
        f"ISOLATION LEVEL {level.name.replace('_', ' ')}" if level else "",
        {None: "", True: "READ ONLY", False: "READ WRITE"}[read_only],
        {None: "", True: "DEFERRABLE", False: "NOT DEFERRABLE"}[deferrable],
    ]
    return " ".join(["BEGIN", *filter(None, modes)])
