"""A renamed consumer is the same consumer, and a removed one stays away."""

from concurrent.futures import Future

import pytest
from confluent_kafka import KafkaError, KafkaException

from outbox import ConfigurationError, OutboxError
from outbox.consumers import PermanentError, controls, dead_letters
from outbox.consumers.intake import naming
from tests.consumers.controls.support import PROMPT, dead_letters_of, heartbeat, register, run_up_to
from tests.consumers.intake.test_restores import backup  # noqa: F401 - a fixture
from tests.support.running import running
from tests.support.waiting import wait_until


def test_a_rename_keeps_the_position_the_letters_and_the_idempotency_keys_even_if_a_restore_loses_it(rig, backup):  # noqa: F811
    calls, new = [], f"{rig.name}-new"

    def mailer(name):
        def mail(event):
            calls.append((event.data, event.idempotency_key))
            if event.data == "b1" and name == rig.name:
                raise PermanentError

        consumer = rig.consumer(name)
        consumer.external(rig.topic)(mail)
        return consumer

    rig.send("a1", "b1")
    run_up_to(rig, 2, mailer(rig.name))
    restore = backup()
    assert controls.rename(rig.name, new) == rig.name
    rig.send("b2")
    run_up_to(rig, 3, mailer(new))
    restore()
    with running(mailer(new), tuning=PROMPT):
        wait_until(lambda: rig.count("parked") == 2)
        assert dead_letters.replay(consumer=new).changed == 1
        wait_until(lambda: rig.count("parked") == 0)
    assert sorted(name for name, _ in calls) == ["a1", "b1", "b1", "b2"]
    assert (len(set(calls)), rig.offsets(new)) == (3, [None])
    assert [it.action for it in controls.history(new)] == ["replay", "rename"]

    assert controls.remove(new).discarded == 0
    for name in (rig.name, new):
        with pytest.raises(ConfigurationError, match="has been removed"):
            mailer(name).run()
    assert (rig.count("subscriptions"), rig.count("processes")) == (0, 0)


def test_a_group_that_cannot_answer_is_asked_again_for_a_lost_rename_and_a_forbidden_one_is_not():
    def failed(code):
        answer = Future()
        answer.set_exception(KafkaException(KafkaError(code)))
        return answer

    assert not naming.was_last_read_as("new", failed(KafkaError.GROUP_AUTHORIZATION_FAILED))
    for code in (KafkaError._TIMED_OUT, KafkaError.COORDINATOR_LOAD_IN_PROGRESS):
        with pytest.raises(KafkaException) as raised:
            naming.was_last_read_as("new", failed(code))
        assert naming.may_pass(raised.value)


def test_a_name_is_never_given_to_two_consumers_and_a_rename_can_be_undone(rig, engine):
    register(rig), register(rig, "other")
    controls.rename("other", "its-alias", engine=engine)
    for new, advice in {"other": "belongs to another", "its-alias": "belongs to another", "a b": "ASCII"}.items():
        with pytest.raises(OutboxError, match=advice):
            controls.rename(rig.name, new, engine=engine)
    with pytest.raises(OutboxError, match="No consumer"):
        controls.rename("unknown", "new", engine=engine)
    for old, new in [(rig.name, "b"), ("b", "c"), ("c", rig.name), (rig.name, "b")]:
        assert controls.rename(old, new, engine=engine) == rig.name
    assert rig.sql("SELECT name FROM outbox.consumer_names ORDER BY named_at DESC LIMIT 1") == [("b",)]


def test_removing_waits_for_the_consumer_to_stop_and_discards_only_its_own_letters(rig):
    register(rig)
    for consumer in (rig.name, "other"):
        dead_letters_of(rig.sql, consumer)
    controls.pause(rig.name)
    heartbeat(rig)
    with pytest.raises(OutboxError, match="Stop it first"):
        controls.remove(rig.name)
    rig.sql("UPDATE outbox.processes SET stopped = true")
    with pytest.raises(OutboxError, match="not confirmed"):
        controls.remove(rig.name, confirm=lambda removal: False)
    assert controls.remove(rig.name, dry_run=True) == controls.remove(rig.name)
    assert ([it.consumer for it in rig.letters()], rig.count("pauses")) == (["other"], 0)
    with pytest.raises(OutboxError, match="has been removed"):
        controls.resume(rig.name)
