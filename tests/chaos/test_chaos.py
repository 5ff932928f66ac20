from contextlib import ExitStack

import pytest

from outbox.console.sandbox import KafkaUnavailableError
from tests.chaos import faults, trial
from tests.chaos.system import new_system
from tests.chaos.writers import Load

pytestmark = pytest.mark.timeout(480)

THREE_HOT_ROWS = Load(160, 3, 1, 2, {"single": 0.5, "bulk": 0.5}, {"good": 1})

STAMP_AT_INSERT = """
DROP TRIGGER stamp_at_commit ON outbox.events;
CREATE FUNCTION too_early() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outbox.advance_sequences();
    INSERT INTO outbox.pending VALUES (nextval('outbox.stamps'), NEW.id, 100, NEW.topic);
    RETURN NULL;
END $$;
CREATE TRIGGER too_early AFTER INSERT ON outbox.events FOR EACH ROW EXECUTE FUNCTION too_early()"""
FORGET_CLAIMS = """
CREATE FUNCTION forget() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN DELETE FROM outbox.processed_events WHERE event_id = NEW.event_id; RETURN NULL; END $$;
CREATE TRIGGER forget AFTER INSERT ON outbox.processed_events FOR EACH ROW EXECUTE FUNCTION forget()"""


@pytest.fixture
def start_system(tmp_path):
    def start(protocol="classic"):
        try:
            return stack.enter_context(new_system(tmp_path, protocol))
        except KafkaUnavailableError:
            pytest.skip("needs a real broker, run from Kafka's jars")

    with ExitStack() as stack:
        yield start
    for log in sorted(tmp_path.glob("*.log")):
        print(f"--- {log.name}\n{log.read_text()[-3000:]}")


def test_crashes_lose_invent_reorder_and_repeat_nothing(start_system):
    figures, broken = trial.run(start_system(), THREE_HOT_ROWS, faults.CRASHES, seed=1)
    assert not broken
    assert figures["applied"] == figures["committed"] > 0


def test_the_trial_fails_once_ordering_and_deduplication_are_broken(start_system):
    sabotaged = start_system()
    sabotaged.sql(STAMP_AT_INSERT)
    sabotaged.sql(FORGET_CLAIMS)
    _, broken = trial.run(sabotaged, THREE_HOT_ROWS, [faults.kill_consumer_before_offset_commit], seed=1, events=1000)
    assert broken.keys() == {"out of order in Kafka", "applied out of order", "applied twice"}


@pytest.mark.parametrize("protocol", ["classic", pytest.param("consumer", marks=pytest.mark.long)])
def test_under_every_fault_each_event_is_applied_once_in_order_or_visibly_dead(start_system, protocol):
    schedule = trial.shuffled(faults.ALL, len(faults.ALL), protocol)
    figures, broken = trial.run(start_system(protocol), trial.MIXED, schedule, seed=protocol)
    print(figures)
    assert not broken
    assert figures["replayed after ValueError"]
    assert figures["discarded"]
