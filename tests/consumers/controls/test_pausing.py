"""A pause stops what it names and nothing else, and outlasts restarts."""

import json
import threading

import pytest

from outbox import OutboxError
from outbox.consumers import PermanentError, controls, dead_letters
from tests.consumers.controls.support import register
from tests.consumers.rig import write
from tests.support.running import outbox_command, running
from tests.support.waiting import wait_until


def test_a_paused_topic_runs_no_event_or_retry_even_after_a_restart_and_then_goes_on_in_order(rig):
    other, began, gate, errors = rig.topics.create(), threading.Event(), threading.Event(), [PermanentError()]
    consumer = rig.consumer()

    def handle(event, session):
        if event.data == "dead1" and errors:
            raise errors.pop()
        if event.data == "a1":
            began.set()
            assert gate.wait(60)
        write(session, event.data)

    consumer.handler(rig.topic)(handle)
    consumer.handler(other)(handle)
    rig.send("dead1", "a1", "a2")
    with running(consumer):
        rig.wait_for_letters(1)
        assert began.wait(60)
        with pytest.raises(OutboxError, match="has not stopped for it"):  # a heartbeat comes in this time
            controls.pause(rig.name, topic=rig.topic, reason="a test", who="ann", wait=3.2)
        gate.set()
        assert not controls.pause(rig.name, topic=rig.topic)
        assert rig.effects() == ["a1"]
        dead_letters.replay(all=True, who="bob")
        rig.send("a3")
    with running(consumer):
        rig.send("other1", topic=other)
        wait_until(lambda: rig.topics.committed(rig.name, other) == [1])
        assert rig.effects() == ["a1", "other1"]
        assert controls.resume(rig.name, who="cy")
        rig.wait_for_effects(5)
    assert (rig.effects("a"), rig.effects("dead")) == (["a1", "a2", "a3"], ["dead1"])
    log = controls.history(rig.name)
    assert [(it.action, it.who) for it in log] == [("resume", "cy"), ("replay", "bob"), ("pause", "ann")]
    assert (log[-1].topic, log[-1].details) == (rig.topic, {"reason": "a test"})


def test_resuming_one_topic_of_a_paused_consumer_leaves_the_others_paused(rig):
    register(rig)
    rig.sql("INSERT INTO outbox.subscriptions (consumer, topic, type) VALUES (%s, 'other', '')", rig.name)
    controls.pause(rig.name, reason="why")
    assert [controls.resume(rig.name, topic=rig.topic) for _ in range(2)] == [True, False]
    assert rig.sql("SELECT topic, reason FROM outbox.pauses") == [("other", "why")]


@pytest.mark.long
def test_the_commands_say_what_they_do_and_show_the_log(rig):
    def run(*arguments):
        ended = outbox_command(rig.settings, "consumer", *arguments)
        return ended.stdout + ended.stderr

    register(rig)
    rig.send("a1")
    assert "is paused" in run("pause", rig.name)
    assert "is now new" in run("rename", rig.name, "new")
    assert "is resumed" in run("resume", "new")
    assert "will be skipped: 1." in run("seek", "new", "--topic", rig.topic, "--to", "now", "--dry-run")
    assert "is not earliest" in run("seek", "new", "--topic", rig.topic, "--to", "soon")
    assert "never start again" in run("remove", "new", "--dry-run")
    assert "is removed" in run("remove", "new", "--yes")
    assert [it["action"] for it in json.loads(run("log", "new", "--json"))] == ["remove", "resume", "rename", "pause"]
    assert "to=new" in run("log")
