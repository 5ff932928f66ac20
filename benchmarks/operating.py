"""The operator's tools, on the 10M sent events that `scale` leaves. A command's time includes its start."""

import json
import time
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection

from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from benchmarks.case import Case, Figures, under
from benchmarks.scaling import history
from benchmarks.stage import Stage, background, python, require, sql
from outbox.console.sandbox.ports import HOST, reserved_port
from outbox.settings import Settings

AUDITED, PRUNED = 300_000, 100_000
PAGES = ("/", "/dead", "/keys", "/events", "/events?q=key-42", "/events/{id}", "/schedules", "/processes", "/actions")

# Many rows share one time, and --since leaves out the instant itself.
NEWEST_SINCE = """
SELECT min(sent_at) - interval '1 ms' FROM (SELECT sent_at FROM outbox.sent ORDER BY sent_at DESC LIMIT %s) AS newest"""
AGE_OLDEST = """
UPDATE outbox.sent_batches SET sent_at = sent_at - interval '1 year'
WHERE sent_at <= (SELECT max(sent_at) FROM (SELECT sent_at FROM outbox.sent ORDER BY sent_at LIMIT %s) AS oldest)"""


def status(stage: Stage) -> Iterator[Figures]:
    stored = history(stage).settings
    with stage.database() as empty:
        for _ in range(stage.runs):
            yield {"ours": _timed(stored, "status")[0] * 1000, "peer": _timed(empty, "status")[0] * 1000}


def audit(stage: Stage) -> Iterator[Figures]:
    stored = history(stage).settings
    since = sql(stored, NEWEST_SINCE, stage.scaled(AUDITED)).isoformat()
    for _ in range(stage.runs):
        yield _audited(stored, "--since", since)


def audit_all(stage: Stage) -> Iterator[Figures]:
    """One run, because it takes minutes."""
    yield _audited(history(stage).settings)


def _audited(settings: Settings, *flags: str) -> Figures:
    seconds, report = _timed(settings, "audit", *flags)  # a finding would end it with an error
    return {"ours": report["sent_events"] / seconds, "seconds": seconds}


def prune(stage: Stage) -> Iterator[Figures]:
    """Before each run, the oldest events are made older than the retention. It rests as it does in production."""
    stored = history(stage).settings
    for _ in range(stage.runs):
        require(sql(stored, "SELECT count(*) FROM outbox.sent_batches"), "nothing to prune; use a larger --scale")
        sql(stored, AGE_OLDEST, stage.scaled(PRUNED))
        seconds, deleted = _timed(stored, "prune")
        yield {"ours": deleted["sent events"] / seconds}


def dashboard(stage: Stage) -> Iterator[Figures]:
    """The first request for each page, from a new process, so that no cache answers it."""
    stored = history(stage).settings
    event_id = sql(stored, "SELECT id FROM outbox.events ORDER BY id LIMIT 1")
    for _ in range(stage.runs):
        with reserved_port() as port, background(stored, "dashboard", "--port", str(port)):
            _get(port, "/static/")  # waits for the server
            pages = {page: _load(port, page.format(id=event_id)) for page in PAGES}
        yield {"ours": max(pages.values())} | pages


def _timed(settings: Settings, *command: str) -> tuple[float, dict]:
    started = time.monotonic()
    output = python(settings, "outbox", *command, "--json")
    return time.monotonic() - started, json.loads(output)


def _load(port: int, path: str) -> float:
    started = time.monotonic()
    code = _get(port, path)
    require(code == 200, f"{path} answered {code}")
    return (time.monotonic() - started) * 1000


@retry(retry=retry_if_exception_type(ConnectionRefusedError), wait=wait_fixed(0.1), stop=stop_after_delay(60))
def _get(port: int, path: str) -> int:
    with closing(HTTPConnection(HOST, port, timeout=120)) as http:
        http.request("GET", path)
        response = http.getresponse()
        response.read()
        return response.status


# `prune` is last, because it deletes.
EXTRAS = {
    "status": Case("`outbox status` on 10M events", "on none", "ms", status, under(1000)),
    "dashboard": Case("The slowest dashboard page on 10M events", "", "ms", dashboard),
    "audit": Case("`outbox audit --since`, for the newest 300,000 of 10M events", "", "events/s", audit),
    "audit_all": Case("`outbox audit` of 10M events", "", "events/s", audit_all),
    "prune": Case("`outbox prune` of the oldest of 10M events", "", "events/s", prune),
}
