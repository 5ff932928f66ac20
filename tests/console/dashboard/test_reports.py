"""The pages say what is so: about consumers that are down, replays that fail, and events that are late or odd."""

import html
import json
import re
import threading
from datetime import timedelta

import outbox
from outbox.console.dashboard import reads
from outbox.consumers import RetryPolicy, controls, dead_letters
from outbox.monitoring.lag import Lags
from tests.console.dashboard.dashboard import (
    TOKEN,
    add_process,
    browsing,
    confirm,
    fields,
    link,
    shown,
    subscribe,
    words,
)
from tests.console.dashboard.test_pages import keys, walk
from tests.support.operating import age
from tests.support.running import running
from tests.support.timed import publish
from tests.support.waiting import wait_until

SCRIPTS = "👩\u200d👩\u200d👧 🏴\U000e0067\U000e0062\U000e007f می\u200cخواهم 1\u00a0000\u202f€"  # noqa: RUF001


def test_a_quiet_handler_that_always_raises_is_failing_and_its_replayed_letters_die_again(rig, ledger):
    consumer, broken = rig.consumer(), [True]

    @consumer.handler(rig.topic, retry=RetryPolicy(attempts=3, initial=0.01, maximum=0.02))
    def invoice(event, session):
        if broken:
            raise ValueError(f"try {event.attempt}")

    subscribe(rig.sql, "stopped", rig.topic)
    subscribe(rig.sql, "picky", rig.topic, "another.type")
    first, second = (ledger.record(rig.topic, "k") for _ in range(2))
    publish(rig.settings)
    with browsing(rig.settings, TOKEN) as client, running(consumer):
        assert f"{rig.name} failing" in words(shown(client, "/", "is failing: its last 3 calls have all raised"))
        assert "failing 3 calls in a row" in words(client.get("/processes"))
        told = words(client.get(f"/events/{first}"))
        assert re.findall(r"attempt (\d) failed: ValueError: try \1", told) == ["1", "2", "3"]
        assert "stopped: not handled yet. The consumer is not running" in told
        assert "picky: no handler for this type" in told
        assert "picky: no handler stopped: not handled yet" in words(client.get("/events"))
        waiting = shown(client, f"/events/{second}", f"behind 1 event of its key. The first, {first}, is dead")
        assert "Failed attempts" in words(client.get(link(waiting, "Open it")))

        confirm(client, "/dead/replay")
        result = shown(client, "/actions", "Replay died again")
        assert first in client.get(link(result, f"{rig.name}: 1 died again")).text
        shown(client, f"/events/{first}", "attempt 1, after a replay, failed")
        broken.clear()
        confirm(client, "/dead/replay")
        shown(client, "/actions", "Replay done 1 of 1 replayed")
        shown(client, "/processes", "some failures")
        assert "is failing" not in words(client.get("/"))


def test_keys_stay_held_after_a_replay_until_their_consumer_has_run_them(settings, failures, sql):
    subscribe(sql, "billing")
    for fail in ((), (None,), (None,)):
        failures.add("a", *fail)
    with browsing(settings, TOKEN) as client:
        confirm(client, "/dead/replay")
        assert "billing: 1 waiting to run It is not running." in words(shown(client, "/actions", "Replay queued"))
        assert re.search(r"1 key .* next to run The consumer is not running .* 2$", words(client.get("/keys")))
        assert "has no live process. It has 3 parked events to run." in words(client.get("/"))


def test_a_replay_counts_only_what_it_changed_and_stop_ends_its_wait(settings, failures):
    for number in range(6):
        failures.add(f"k{number}")
    with browsing(settings, TOKEN) as client:
        started = confirm(client, "/dead/replay", rate="0.1")
        wait_until(lambda: keys("waiting"))
        stopped = client.post(re.search(r"/actions/\w+/stop", started.text)[0], data=fields(started))
        assert ("Replay stopped 1 of 6" in words(stopped), keys("waiting")) == (True, ["k0"])

        confirm(client, "/dead/replay", rate="2")
        wait_until(lambda: len(keys("waiting")) > 1)
        discarded = dead_letters.discard(all=True).changed
        told = words(shown(client, "/actions", "Replay queued"))
    assert f"{5 - discarded} of 5 replayed" in told
    assert len(keys("waiting")) == 6 - discarded


def test_a_cause_shows_its_different_messages_and_so_does_the_confirmation(settings, failures):
    for key, text in zip("abc", ("card expired", "no stock", "card expired"), strict=True):
        failures.add(key, text=text)
    with browsing(settings, TOKEN) as client:
        for path in ("/dead", "/dead/discard"):
            assert "2 \u00d7 card expired 1 \u00d7 no stock" in words(client.get(path))
        assert str(link(client.get(link(client.get("/dead?topic=orders"), "Discard all")), "Cancel")).endswith(
            "=orders"
        )
        assert link(client.get("/dead/discard?back=//example.test"), "Cancel").path.endswith("/dead")
    with browsing(settings) as client:
        assert "ValueError 2 different messages" in words(client.get("/dead"))


def test_text_in_any_script_is_shown_as_it_is_and_a_shown_payload_is_the_same_json(settings, failures):
    text = SCRIPTS + "\u202e\x7f"
    letter = failures.add(SCRIPTS, text=text)
    with browsing(settings, TOKEN) as client:
        page = client.get("/dead/letter", params={"id": letter}).text
    payload = html.unescape(re.search(r'id="payload".*?<pre>(.*?)</pre>', page, re.DOTALL)[1])
    assert (json.loads(payload), SCRIPTS in payload) == ({"text": text}, True)
    assert (f"<bdi>{SCRIPTS}</bdi>" in page, "\u202e" in page) == (True, False)


def test_the_links_of_any_key_lead_to_that_keys_events_alone(settings, engine, failures):
    odd = [b"\xff\x00", rb"\xff\x00", b"", b"x" * 100_000, b"x" * 100_001, b"a ", b"a", b"a\nb", SCRIPTS.encode()]
    with engine.begin() as connection:
        pairs = [[str(outbox.record(connection, "orders", {}, key=key)) for _ in range(2)] for key in odd]
    for key, (dead, waiting) in zip(odd, pairs, strict=True):
        failures.add(key, id=dead)
        failures.add(key, None, id=waiting)
    with browsing(settings) as client:
        held = client.get("/keys")
        assert len(held.text) < 50_000
        for (dead, waiting), row in zip(pairs, held.text.split('<tr id="key-')[1:], strict=True):
            events, _, queue = (held.url.join(html.unescape(it)) for it in re.findall(r'href="([^"#]+)"', row))
            assert re.findall(r'id="event-(\S+)"', client.get(events).text) == [waiting, dead]
            assert re.findall(r'id="letter-billing-(\S+)"', client.get(queue).text) == [waiting]


def test_a_search_forgives_a_pasted_space_and_takes_the_short_id_of_the_lists(settings, engine, failures):
    with engine.begin() as connection:
        wanted, _ = (str(outbox.record(connection, "orders", {}, key=key)) for key in ("1234", "12345"))
    foreign = failures.add("1234", id="another-producers-id-0042")
    with browsing(settings) as client:
        for text in ("1234 ", f"…{wanted[-12:]}", f" {wanted[-12:].upper()}"):
            assert re.findall(r'id="event-(\S+)"', client.get("/events", params={"q": text}).text) == [wanted]
        assert foreign in str(link(client.get("/events", params={"q": f"…{foreign[-12:]}"}), "is set aside"))
        for since in ("15 min", "2H", "7 days"):
            assert "1 dead letter," in words(client.get("/dead", params={"key": "1234 ", "since": since}))


def test_events_are_listed_by_state_and_an_overdue_one_is_late_everywhere(settings, engine, sql):
    with browsing(settings, tuning=reads.DashboardTuning(page_rows=2, fresh_seconds=0.1)) as client:
        assert "No relay has run here. Start outbox relay" in words(client.get("/"))
        with engine.begin() as connection:
            delayed = [outbox.record(connection, "orders", {}, delay=timedelta(days=days)) for days in (3, 1, 2, 4)]
        with engine.begin() as connection:
            outbox.cancel(connection, delayed.pop())
        assert "Start outbox relay" in words(shown(client, "/", "No relay is active, and none has ever run"))
        age(sql, "events", "recorded_at", "2 days")
        for table in ("events", "scheduled"):
            age(sql, table, "due_at", "1 day 10 minutes")
        assert re.search(r"Backlog age oldest 10 min", words(shown(client, "/", "Unsent 1 oldest 10 min")))
        assert "late by 10 min" in words(client.get(f"/events/{delayed[1]}"))
        with engine.begin() as connection:
            unsent = [outbox.record(connection, "orders", {}) for _ in range(2)]

        def listed(state):
            return [it for page in walk(client, f"/events?state={state}", r'id="event-(\S+)"') for it in page]

        assert listed("delayed") == [str(delayed[n]) for n in (1, 2, 0)]
        assert listed("unsent") == list(map(str, [delayed[1], *unsent]))
        assert len(listed("cancelled")) == 1
        assert listed("unsent&topic=other") == []


def test_the_pages_go_on_updating_while_kafka_keeps_the_lags_waiting(settings, failures, monkeypatch):
    answers, released = iter([Lags("no answer", {})]), threading.Event()
    monkeypatch.setattr(reads.lag, "ask", lambda *_: next(answers, None) or (released.wait(120) and Lags(None, {})))
    with browsing(settings, tuning=reads.DashboardTuning(fresh_seconds=0.1, lags_fresh_seconds=0)) as client:
        try:
            for number in (1, 2, 3):
                failures.add(f"k{number}")
                assert "No broker answers" in words(shown(client, "/", f"billing has {number} dead letter"))
        finally:
            released.set()


def test_a_replaced_process_is_no_problem_and_one_that_nothing_replaced_is(settings, sql):
    add_process(sql, "killed", "billing", started="1 hour", seen="5 min")
    add_process(sql, "successor", "billing", started="4 min")
    add_process(sql, "lost", "audit", started="3601 s", seen="5 min")
    add_process(sql, "replica", "audit", started="3600 s")
    with browsing(settings) as client:
        told = words(client.get("/processes"))
    assert ("replaced killed" in told, "silent lost" in told, "Processes 1 Actions" in told) == (True, True, True)


def test_a_pause_is_made_shown_and_ended_with_the_buttons_and_is_logged(settings, sql):
    subscribe(sql, "billing")
    subscribe(sql, "billing", "refunds")
    add_process(sql, "worker", "billing", obeyed=[])
    with browsing(settings) as client:
        assert "/consumers/" not in client.get("/").text
        for path in ("/consumers/pause?name=billing", "/consumers/resume?name=billing"):
            assert client.get(path).status_code == client.post(path, data={}).status_code == 403
    with browsing(settings, TOKEN) as client:
        url = link(client.get("/"), "Pause")
        assert client.post(url, data={"secret": ""}).status_code == 403
        told = words(confirm(client, url, topic="refunds", reason="The bank is down"))
        assert re.search(r"1 pause .* refunds of consumer billing was paused .* 'Ada' .*: The bank is down.", told)
        assert "billing pausing" in told
        sql("""UPDATE outbox.processes
               SET report = report || jsonb_build_object('obeyed', ARRAY(SELECT id FROM outbox.pauses))""")
        overview = shown(client, "/", "billing partly paused")
        assert "billing running" in words(confirm(client, link(overview, "Resume")))
        assert re.search(
            r"resume billing refunds .* pause billing refunds reason The bank", words(client.get("/actions"))
        )
        assert confirm(client, url, topic="nowhere").status_code == 400
    assert [it.action for it in controls.history()] == ["resume", "pause"]


def test_an_erased_event_is_shown_as_erased_and_not_as_a_tombstone_or_a_cancelled_one(settings, engine, failures):
    with engine.begin() as connection:
        event_id = outbox.record(connection, "orders", {"name": "Grace"}, key="customer-7")
    failures.add("customer-7", text="Grace", id=event_id)
    controls.erase("orders", "customer-7", discard=True, wait=0)
    with browsing(settings, TOKEN) as client:
        for path in (f"/events/{event_id}", f"/dead/letter?id={event_id}"):
            told = words(client.get(path))
            assert ("Payload Erased" in told, "Key erased" in told) == (True, True), path
            assert not re.search("Grace|customer-7|tombstone", told), path
        assert "No cancelled events" in words(client.get("/events?state=cancelled"))
        assert re.search("Log .* erase ", words(client.get("/actions")))
