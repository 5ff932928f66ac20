"""What the pages say, what the actions do, and what both cost."""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

import outbox
from outbox import migrations
from outbox.console.dashboard import charts, reads
from outbox.console.dashboard.reads import DashboardTuning
from outbox.consumers import dead_letters
from outbox.relay import Relay
from tests.console.dashboard.dashboard import (
    PAGES,
    TOKEN,
    Failures,
    browsing,
    declined,
    fields,
    grouped,
    links,
    malformed,
    words,
    wrapped,
)
from tests.support.pgbouncer import pgbouncer
from tests.support.running import running
from tests.support.waiting import wait_until


def keys(state="dead", **selection):
    return [letter.key for letter in dead_letters.find(state=state, **selection)]


def walk(client, url, pattern):
    """Follow a list's pages to its end, and return what matches on each."""
    found = []
    for _ in range(50):
        response = client.get(url)
        found.append(re.findall(pattern, response.text))
        if not (following := re.search(r'rel="next" href="([^"]+)"', response.text)):
            return found
        url = response.url.join(following[1].replace("&amp;", "&"))
    raise AssertionError("the list has no end")


def test_a_cause_is_a_class_and_its_frames_whatever_the_message_and_can_be_selected(failures):
    for key in "abc":
        failures.add(key, text=f"order {key}")
    failures.add("d", malformed)
    failures.add("e", malformed)
    failures.add("f", wrapped)
    failures.add("g", consumer="audit")
    causes = dead_letters.causes()
    assert [(cause.count, cause.example.key) for cause in causes[:2]] == [(3, "a"), (2, "d")]
    assert sorted("".join(keys(cause=cause.id)) for cause in causes) == ["abc", "de", "f", "g"]
    assert dead_letters.causes(limit=1) == causes[:1]
    assert keys(error="valueerror: no") == ["d", "e", "f", "g"]
    assert keys(error_class="lookup") == keys(key="f") == ["f"]
    assert keys(error_class="order") == keys(cause="-") == keys(until=timedelta(hours=1)) == []
    assert dead_letters.discard(cause=causes[1].id).changed == 2
    assert keys("discarded") == ["d", "e"]


@pytest.mark.parametrize("fail", [declined, wrapped, grouped])
def test_a_search_for_an_error_sees_the_classes_and_messages_of_its_chain_and_nothing_else(failures, fail):
    failures.add("a", fail, text="card refused")
    for word in ("file", "line", "raise", "traceback", "most recent", "direct cause", "declined", "dashboard", "---"):
        assert keys(error=word) == [], word
    assert keys(error="VALUEERROR: card refused") == ["a"]


def test_a_long_chained_error_is_one_cause_with_its_commonest_messages(failures):
    for number, length in enumerate([10, 7000, 7900, 8000, 9000, 30_000, 10, 10]):
        failures.add(f"k{number}", wrapped, text=f"{length} " + "x" * length)
    [cause] = dead_letters.causes()
    assert (cause.count, cause.distinct_messages, len(cause.messages)) == (8, 6, 5)
    assert cause.messages[0] == ("10 xxxxxxxxxx", 3)


def test_letters_of_the_previous_release_have_causes_too(failures, sql):
    for key, fail in zip("abc", (wrapped, wrapped, malformed), strict=True):
        failures.add(key, fail, text=key)
    failures.add("d")
    sql("UPDATE outbox.parked SET frames_hash = NULL")
    assert [cause.count for cause in dead_letters.causes()] == [2, 1, 1]


def test_an_action_changes_only_what_was_counted_and_is_logged_without_payloads(settings, failures, caplog):
    for key in "abc":
        failures.add(key, text="card4242")
    failures.add("d", malformed)
    with browsing(settings, TOKEN) as client:
        url = next(each for each in links(client.get("/dead")) if re.search("/dead/discard.*cause=", each))
        asked = client.get(url)
        assert "Discard 3 dead letters? where billing topic orders class ValueError cause" in words(asked)
        failures.add("late")
        client.post(url, data=fields(asked))
        wait_until(lambda: re.search("Discard done .* 3 of 3", words(client.get("/actions"))))
        assert (keys("discarded"), keys()) == (["a", "b", "c"], ["d", "late"])
        assert client.post(url, data=fields(asked)).url.path.endswith("/actions")  # as after a double click
        assert "Nothing to discard" in words(client.get(url.replace("discard?", "discard?key=a&")))
        assert re.search(r"Log .* discard billing letters 3 'Ada' at 127.0.0.1", words(client.get("/actions")))
    assert re.search(r"'Ada' at 127.0.0.1 \(session \w+\) began to discard 3 dead letters: .*'cause'", caplog.text)
    assert "done, after 3 of 3" in caplog.text
    assert "card4242" not in caplog.text


def test_a_tick_selects_one_consumers_letter_and_no_tick_selects_nothing(settings, failures):
    shared = failures.add("a")
    failures.add("a", id=shared, consumer="audit")
    other = failures.add("b", consumer="audit")
    with browsing(settings, TOKEN) as client:
        url, form, ticks = (
            "/dead/replay?ticked=only",
            fields(client.get("/dead")),
            [f"billing {shared}", f"audit {other}"],
        )
        for nothing in (client.get(url), client.post(url, data=form), client.post(url, data=form | {"tick": ""})):
            assert "Nothing to replay" in words(nothing)
        asked = client.post(url, data=form | {"tick": ticks})
        assert ("Replay 2 dead letters?" in words(asked), len(keys())) == (True, 3)
        client.post(url, data=fields(asked) | {"tick": ticks})
        wait_until(lambda: len(keys("waiting")) == 2)
    assert [(letter.consumer, letter.id) for letter in dead_letters.find()] == [("audit", shared)]


def test_a_long_replay_outlives_its_request_and_can_be_stopped(settings, failures):
    for number in range(60):
        failures.add(f"k{number}")
    with browsing(settings, TOKEN) as client:
        form = fields(client.get("/dead/replay")) | {"rate": "1"}
        client.post("/dead/replay", data=form)
        started = client.post("/dead/replay", data=form)
        (stop,) = re.findall(r"/actions/\w+/stop", started.text)
        wait_until(lambda: len(keys("waiting")) >= 2)
        client.post(stop, data=form)
        told = wait_until(lambda: re.search(r"Replay stopped (\d+) of 60", words(client.get("/actions"))))
    assert len(keys("waiting")) == int(told[1]) == 60 - len(keys()) < 60


def test_the_relays_and_the_consumers_letters_and_keys_are_paged_as_one_list(settings, engine, failures, topics):
    topic = topics.create(config={"max.message.bytes": "1000"})
    with engine.begin() as connection:
        refused = [str(outbox.record(connection, topic, b"x" * 5000, key=key)) for key in "xy"]
        for _ in range(3):
            outbox.record(connection, topic, {}, key="x")
    with running(Relay(settings)):
        wait_until(lambda: len(keys()) == 2 and len(keys("waiting")) == 3)
    parked = [failures.add(key) for key in "abc"]
    failures.add("b", None)
    failures.add("r", retry_in=3600)
    with browsing(settings, TOKEN, tuning=DashboardTuning(page_rows=2)) as client:
        listed = walk(client, "/dead", r'name="tick" value="\S+ (\S+)"')
        assert listed == [parked[:2], [parked[2], refused[0]], refused[1:]]
        assert walk(client, "/keys", r"/events\?topic=\S+key=(\w)") == [["x", "b"], ["y", "a"], ["c", "r"]]
        assert re.search(rf"x \(relay\) {topic} …{refused[0][-12:]} dead .* 3 b billing", words(client.get("/keys")))
        assert re.search(rf"\(relay\) {topic} {topic} .* 2 Replay", words(client.get("/dead?owner=(relay)")))
        assert "set aside by the relay" in words(client.get("/events", params={"q": f" {refused[0]} "}))
        asked = client.get("/dead/discard?owner=(relay)&key=y")
        client.post(asked.url, data=fields(asked))
        wait_until(lambda: keys("discarded") == ["y"])


@pytest.mark.parametrize("seconds", [0, 60])
def test_a_search_by_key_finds_each_event_once_however_it_is_cut_into_slices(settings, engine, seconds):
    key = "0198c0de-5b1a-7c3e-9f40-2d6a81e7b5c4"
    with engine.begin() as connection:
        ids = [outbox.record(connection, "orders", {}, key=key if n < 9 or n % 30 == 0 else n) for n in range(100)]
    wanted = [str(each) for n, each in enumerate(ids) if n < 9 or n % 30 == 0]
    with browsing(settings, tuning=DashboardTuning(page_rows=4, slice_events=20, search_seconds=seconds)) as client:
        pages = walk(client, f"/events?q={key}", r'id="event-(\S+)"')
        assert [each for page in pages for each in page] == wanted[::-1]
        assert ("Searched 20 events" in words(client.get(f"/events?q={key}"))) == (seconds == 0)
        assert "No more events match" in words(client.get(f"/events?topic=other&start={ids[10]}"))


def test_many_open_pages_share_one_read(settings, monkeypatch):
    snapshots, read_database = [], reads.read_database
    monkeypatch.setattr(reads, "read_database", lambda settings: snapshots.append(1) or read_database(settings))
    with (
        browsing(settings, tuning=DashboardTuning(fresh_seconds=3600, lags_fresh_seconds=3600)) as client,
        ThreadPoolExecutor(12) as tabs,
    ):
        assert {response.status_code for response in tabs.map(client.get, PAGES * 4)} == {200}
    assert len(snapshots) == 2  # one for the pages, and one from which to measure the lags


def test_bad_input_gets_a_page_that_says_so(settings):
    bad = ["/?span=1y", "/dead?state=x", "/dead?since=soon", "/dead?after=x", "/dead?topic=%00", "/keys?page=0"]
    bad += ["/events?start=x", "/events?state=x", "/keys?key_sha256=x", "/schedules?name=x"]
    odd = ["/dead?cause='&id=%00&key=%00%ff&since=99999999w", "/keys?key=%00&page=9999999", "/events?q=%00%25"]
    with browsing(settings) as client:
        assert {path: client.get(path).status_code for path in bad} == dict.fromkeys(bad, 400)
        assert {path: client.get(path).status_code for path in odd} == dict.fromkeys(odd, 200)
        assert {
            client.get(path).status_code for path in ("/x", "/events/x", "/dead/letter", "/static/x", "/dead?replay=x")
        } == {404}


def test_it_works_behind_pgbouncer_with_a_mixed_case_schema(empty_settings, engine):
    settings = empty_settings.model_copy(update={"schema": "Our Outbox"})
    migrations.migrate(settings)
    Failures(engine, settings).add("a")
    with (
        pgbouncer(settings.database_url) as url,
        browsing(settings.model_copy(update={"database_url": url}), TOKEN) as client,
    ):
        assert {client.get(path).status_code for path in PAGES} == {200}
        client.post("/dead/discard", data=fields(client.get("/dead/discard")))
        wait_until(lambda: keys("discarded") == ["a"])


def test_a_missing_schema_gets_a_page_that_names_the_fix(empty_settings):
    with browsing(empty_settings) as client:
        assert all("outbox migrate" in words(client.get(path)) for path in PAGES)


def test_with_kafka_silent_the_pages_show_all_but_the_lag(settings, failures, port):
    failures.add("a")
    with browsing(settings.model_copy(update={"bootstrap_servers": f"127.0.0.1:{port}"})) as client:
        assert "1 dead letter," in words(client.get("/dead"))
        overview = words(client.get("/"))
        assert "No broker answers" in overview
        assert "billing has 1 dead letter" in overview


@given(st.lists(st.floats(0, 1e9), max_size=5), st.booleans())
def test_a_chart_keeps_every_point_inside_its_axes(values, ages):
    times = [datetime(2027, 1, 1, tzinfo=UTC) + timedelta(minutes=n) for n in range(len(values))]
    chart = charts.chart("", times, {"line": values}, ages=ages)
    assert all(0 <= float(number) <= 100 for number in re.findall(r"[^ ,]+", chart.lines["line"]))
    assert 3 <= len(chart.rows) == len({label for _, label in chart.rows}) <= 6
