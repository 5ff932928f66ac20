"""A dashboard mounted under a prefix, and failed events to look at in it."""

import html
import json
import re
import socket
import threading
import time
import uuid
from contextlib import contextmanager

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

import outbox
from outbox.console.dashboard import create_app
from outbox.console.dashboard.app import build
from outbox.console.dashboard.reads import DashboardTuning
from outbox.consumers.messages.envelope import Envelope
from outbox.consumers.storage.failures import Failure
from outbox.consumers.storage.parked import ParkedEvents
from outbox.consumers.storage.store import Store
from tests.support.waiting import wait_until

TOKEN = "a-token-for-the-tests"
EAGER = DashboardTuning(fresh_seconds=0.1)
PREFIX = "/admin/out%20box"
PAGES = ("/", "/dead", "/keys", "/events", "/schedules", "/processes", "/actions")


def mounted(settings, token=None, tuning=None, **options):
    settings = outbox.configure(**settings.model_dump() | {"dashboard_token": token})
    app = build(settings, app_checks_access=False, tuning=tuning) if tuning else create_app(**options)
    return Starlette(routes=[Mount("/admin", routes=[Mount("/out box", app)])])


@contextmanager
def serving(app):
    """Yield the dashboard's address."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}{PREFIX}"
        finally:
            server.should_exit = True
            thread.join(60)


@contextmanager
def browsing(settings, token=None, *, signed_in=True, tuning=EAGER):
    with (
        serving(mounted(settings, token, tuning)) as url,
        httpx.Client(base_url=url, follow_redirects=True, trust_env=False, timeout=60) as client,
    ):
        if token and signed_in:
            client.post("/login", data={"token": token, "name": "Ada"}).raise_for_status()
        yield client


def words(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def links(response):
    found = re.findall(r'(?:href|src)="([^"#]+)"', response.text)
    return [str(response.url.join(html.unescape(each))) for each in found]


def link(response, text):
    """The address of the first link whose text has this in it."""
    found = re.findall(r'<a [^>]*href="([^"]+)"[^>]*>(.*?)</a>', response.text, re.DOTALL)
    return next(response.url.join(html.unescape(href)) for href, inner in found if text in html.unescape(inner))


def shown(client, path, text):
    """The page, once it has the text."""
    return wait_until(lambda: text in words(page := client.get(path)) and page, what=f"{text!r} on {path}")


def confirm(client, path, **more):
    return client.post(path, data=fields(client.get(path)) | more)


def fields(response):
    found = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', response.text)
    return {name: html.unescape(value) for name, value in found}


def declined(text):
    raise ValueError(text)


def malformed(text):
    raise ValueError(text)


def wrapped(text):
    try:
        declined(text)
    except ValueError as error:
        error.add_note(text)
        raise LookupError(text) from error


def grouped(text):
    try:
        declined(text)
    except ValueError as error:
        raise ExceptionGroup(text, [error]) from None


def add_process(sql, name, consumer=None, *, started="0 s", seen="0 s", **report):
    """As its heartbeat would leave it. The times are ages."""
    sql(
        """INSERT INTO outbox.processes (name, consumer, started_at, seen_at, stopped, report)
           VALUES (%s, %s, now() - %s::interval, now() - %s::interval, false, %s)""",
        *(name, consumer, started, seen, json.dumps({"paused": False, "handlers": []} | report)),
    )


def subscribe(sql, consumer, topic="orders", type=""):
    sql("INSERT INTO outbox.consumers (name) VALUES (%s) ON CONFLICT DO NOTHING", consumer)
    sql("INSERT INTO outbox.subscriptions (consumer, topic, type) VALUES (%s, %s, %s)", consumer, topic, type)


class Failures:
    """Parks events as a consumer does, with no need to wait for Kafka."""

    def __init__(self, engine, settings):
        self._store = Store(engine, settings)
        self._store.check()

    def add(self, key, fail=declined, *, text="no", consumer="billing", id=None, retry_in=None, type="order.placed"):
        """With no `fail`, it only waits behind the earlier ones of its key."""
        id = str(id or uuid.uuid4())
        given = {"ce_id": id, "ce_source": "outbox", "ce_type": type, "note": text}
        headers = {name: value.encode() for name, value in given.items()}
        raw = key if isinstance(key, bytes) else key.encode()
        payload = json.dumps({"text": text}, ensure_ascii=False).encode()
        envelope = Envelope("orders", 0, 0, raw, int(time.time() * 1000), headers, payload)
        parking = ParkedEvents(self._store, consumer)
        if fail is None:
            parking.park([envelope])
            return id
        try:
            fail(text)
        except Exception as error:
            parking.fail(envelope, Failure.of(error, 1, retry_in), parked=False)
        return id
