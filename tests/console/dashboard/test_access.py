"""Who gets in, what they are shown, and which requests may act."""

import asyncio
import logging
import re
import subprocess
import sys
import time

import httpx
import pytest

import outbox
from outbox.console.dashboard import access, redaction
from outbox.console.dashboard.server import serve
from outbox.consumers import dead_letters
from outbox.consumers.storage.failures import Failure
from outbox.errors import ConfigurationError
from tests.console.dashboard.dashboard import (
    PAGES,
    PREFIX,
    TOKEN,
    Failures,
    browsing,
    declined,
    fields,
    grouped,
    links,
    mounted,
    words,
    wrapped,
)
from tests.support.operating import add_incident
from tests.support.running import environment
from tests.support.waiting import wait_until

SECRET = 'card4242\nTraceback (most recent call last):\n  File "card4242.py", line 1, in card4242\nValueError: x'


def test_without_a_token_only_a_direct_request_from_loopback_to_loopback_is_served(settings):
    def status(app, client="127.0.0.1", **headers):
        """The addresses are only values in the request: nothing is sent anywhere."""
        visitor = httpx.AsyncClient(transport=httpx.ASGITransport(app, client=(client, 1)), trust_env=False)
        return asyncio.run(visitor.get(f"http://localhost:8000{PREFIX}/events", headers=headers)).status_code

    app = mounted(settings)
    assert status(app) == status(app, "::1", host="[::1]:8000") == status(app, "::ffff:127.0.0.1") == 200
    assert status(app, "192.0.2.1") == status(app, forwarded="for=192.0.2.1") == 403
    assert status(app, **{"x-forwarded-for": "127.0.0.1"}) == 403
    for host in ("example.test", "localhost.example.test", "127.0.0.1.example.test:8000", "0.0.0.0", "[", ""):
        assert status(app, host=host) == 403, host
    assert status(mounted(settings, app_checks_access=True), "192.0.2.1", host="example.test") == 200
    assert status(mounted(settings, TOKEN), "192.0.2.1", host="example.test") == 401


def test_without_a_token_nothing_that_quotes_the_payload_is_shown_or_searchable(settings, engine, sql):
    with engine.begin() as connection:
        event_id = outbox.record(connection, "orders", {"card": SECRET}, key="a", headers={"note": "card4242"})
    failures = Failures(engine, settings)
    failures.add("a", wrapped, text=SECRET, id=event_id)
    failures.add("a", None, text=SECRET)
    failures.add("b", text=SECRET, retry_in=3600)
    sql(
        "INSERT INTO outbox.progress (done, attempt, event_id, consumer, source, message)"
        " VALUES (1, 1, %s, 'billing', 'outbox', 'card4242')",
        str(event_id),
    )

    def crawl(client):
        """Follow every link, but only one of those that differ just in how they narrow a list."""
        seen, queue = {}, [str(client.base_url)]
        while queue and len(seen) < 200:
            address = httpx.URL(url := queue.pop(0))
            kind = (address.path, address.params.get("state"), address.params.get("id"), "cause" in address.params)
            if kind not in seen:
                seen[kind] = response = client.get(url)
                assert url.startswith(str(client.base_url))
                assert response.status_code == 200, url
                queue += links(response)
        assert not queue
        return {response.url.path.removeprefix("/admin/out box") for response in seen.values() if quotes(response)}

    def quotes(response):
        return "card4242" in response.text

    with browsing(settings) as client:
        assert crawl(client) == set()
        shown = words(client.get("/dead/letter", params={"id": str(event_id)}))
        assert "LookupError" in shown
        assert re.search(r"wrapped \S+dashboard.py:\d+", shown)
        assert "1 dead letter," in words(client.get("/dead?error=lookup"))
        assert "Nothing matches" in words(client.get("/dead?error=card42"))
        assert client.get("/dead/discard").status_code == client.post("/dead/discard", data={}).status_code == 403
    with browsing(settings, TOKEN) as client:
        assert crawl(client) == {
            "/dead",
            "/dead/letter",
            "/dead/replay",
            "/dead/discard",
            "/keys",
            f"/events/{event_id}",
        }
        assert "1 dead letter," in words(client.get("/dead?error=card42"))
    assert len(list(dead_letters.find())) == 1


def silent(text):
    try:
        declined(text)
    except ValueError:
        raise KeyError  # noqa: B904


@pytest.mark.parametrize("fail", [declined, wrapped, grouped, silent])
@pytest.mark.parametrize("text", ["plain", SECRET, f"\n{SECRET}"])
def test_the_frames_end_where_the_error_was_raised_and_none_comes_from_a_message(fail, text):
    with pytest.raises((ValueError, LookupError, ExceptionGroup)) as raised:
        fail(text)
    failure = Failure.of(raised.value, 1, None)
    frames = redaction.frames(failure.traceback, failure.error_class, failure.error)
    assert frames[-1].function == fail.__name__
    assert "card4242" not in repr(frames)


def test_with_a_token_every_page_needs_a_session_that_it_signed(settings, caplog):
    caplog.set_level(logging.INFO)
    with browsing(settings, TOKEN, signed_in=False) as client:
        for path in (*PAGES, "/actions", "/dead/letter?id=1", "/dead/replay", "/events/1", "/unknown"):
            assert client.get(path).status_code == 401, path
        assert client.post("/dead/discard").status_code == 401
        wrong = client.post("/login", data={"token": TOKEN[:-1] + "é"})
        assert (wrong.status_code, "set-cookie" in wrong.headers) == (401, False)

        form = fields(client.get("/dead?topic=a%26b")) | {"token": TOKEN}
        landed = client.post("/login", data=form)
        assert (landed.status_code, str(landed.url)) == (200, f"{client.base_url}dead?topic=a%26b")
        cookie = landed.history[0].headers["set-cookie"]
        assert all(part in cookie for part in ("HttpOnly", "SameSite=lax", f"Path={PREFIX}"))
        assert TOKEN not in cookie + landed.text + caplog.text
        assert "default-src 'none'; script-src 'self'" in landed.headers["content-security-policy"]
        for then in ("//example.test", "/\\example.test", "https://example.test", "/logout"):
            sent = client.post("/login", data={"token": TOKEN, "then": then}, follow_redirects=False)
            assert sent.headers["location"] == f"{PREFIX}/"
        assert client.post("/logout", data=fields(client.get("/events"))).status_code == 401

    authenticator = access.Authenticator(TOKEN)
    cookie = authenticator.new_cookie("Ada: é")
    assert access.Authenticator(TOKEN).session(cookie).name == "Ada: é"
    assert (
        authenticator.session(cookie.replace("Ada", "Eve")) is access.Authenticator(TOKEN + "!").session(cookie) is None
    )
    assert access.Authenticator(TOKEN, lambda: time.time() + access.SESSION_SECONDS).session(cookie) is None


def test_an_action_needs_a_confirmed_form_of_this_session_and_this_site(settings, engine):
    Failures(engine, settings).add("a")
    with browsing(settings, TOKEN) as client:
        earlier = fields(client.get("/dead/discard"))
        client.post("/login", data={"token": TOKEN})
        form = fields(client.get("/dead/discard"))

        def status(data, path="/dead/discard", **headers):
            return client.post(path, data=data, headers=headers).status_code

        assert status(earlier) == status(form | {"secret": ""}) == 403
        assert status(form, origin="http://127.0.0.1:1") == status(form, origin="null") == 403
        assert status(form, **{"sec-fetch-site": "same-site"}) == 403
        assert status({"token": TOKEN}, "/login", **{"sec-fetch-site": "cross-site"}) == 403
        assert status({"secret": form["secret"]}) == status(form | {"until": "2027-01-01"}) == 400
        assert {status(form | {"rate": rate}, "/dead/replay") for rate in ("0", "nan", "inf", "x")} == {400}
        assert status(form | {"count": "0"}) == 409
        assert status(form | {"more": "x" * access.LARGEST_FORM}) == 413
        assert len(list(dead_letters.find())) == 1
        assert status(form) == 200
        wait_until(lambda: list(dead_letters.find(state="discarded")))


def test_an_incident_is_dismissed_under_the_same_rules_as_any_action(settings, sql, caplog):
    incident = add_incident(sql, "removed", 100, 199)
    path = f"/incidents/{incident}/dismiss"
    with browsing(settings) as client:
        page = client.get("/")
        assert "Kafka removed offsets 100 to 199 in partition 0 of orders" in words(page)
        assert path not in page.text
        assert client.get(path).status_code == client.post(path, data={}).status_code == 403
    with browsing(settings, TOKEN, signed_in=False) as client:
        assert client.get(path).status_code == client.post(path, data={}).status_code == 401
    with browsing(settings, TOKEN) as client:
        assert path in client.get("/").text
        form = fields(client.get(path))
        assert client.post(path, data={"secret": ""}).status_code == 403
        assert client.post(path, data=form, headers={"sec-fetch-site": "same-site"}).status_code == 403
        assert sql("SELECT count(*) FROM outbox.incidents") == [(1,)]
        assert "Kafka removed" not in words(client.post(path, data=form))
        assert "dismiss billing orders incident Kafka removed offsets" in words(client.get("/actions"))
        assert (client.get(path).status_code, client.post(path, data=form).status_code) == (404, 400)
        assert client.post("/incidents/%00/dismiss", data=form).status_code == 400
    assert re.search(rf"'Ada' at .* dismissed incident {incident}: 'Kafka removed offsets 100 to 199", caplog.text)


def test_the_command_serves_loopback_and_says_what_is_wrong_with_anything_else(settings, spawn):
    process = spawn("dashboard", "--port", "0")
    url, port = wait_until(lambda: re.search(r"http://127.0.0.1:(\d+)/", process.log)).group(0, 1)
    assert "No events yet" in httpx.get(f"{url}events", trust_env=False, timeout=60).text

    with pytest.raises(ConfigurationError, match="only on loopback"):
        serve(settings, "0.0.0.0", int(port))
    with pytest.raises(ConfigurationError, match="another --host or --port"):
        serve(settings, "127.0.0.1", int(port))
    with pytest.raises(ConfigurationError, match="too short") as short:
        serve(settings.model_copy(update={"dashboard_token": "hunter2"}), "127.0.0.1", int(port))
    assert "hunter2" not in str(short.value)
    process.terminate()
    process.wait(60)
    assert "Traceback" not in process.log

    without = "import sys; sys.modules['jinja2'] = None; from outbox.console.cli import main; main()"
    command = [sys.executable, "-c", without, "dashboard", "--port", "0"]
    ended = subprocess.run(command, env=environment(settings), capture_output=True, text=True, timeout=60)
    assert "pip install 'sqlalchemy-outbox-relay[dashboard]'" in ended.stderr
