from contextlib import ExitStack

import psycopg
import pytest

import outbox
from outbox.console.sandbox import KafkaUnavailableError
from tests.chaos import deploys, faults, rewinds, trial
from tests.chaos.system import FIRST_TYPE, new_system
from tests.chaos.writers import Load

pytestmark = pytest.mark.timeout(480)

THREE_HOT_ROWS = Load(160, 3, 1, 2, {"single": 0.5, "bulk": 0.5}, {"good": 1})
STALE = "stale as a compacted key's last message"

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
NOTICE_NO_RESTORE = """
CREATE OR REPLACE FUNCTION outbox.require_instance(expected text) RETURNS void LANGUAGE plpgsql AS 'BEGIN END'"""
FIND_NO_LOST_EVENTS = """
CREATE OR REPLACE FUNCTION outbox.lost_events(ids uuid[], recorded timestamptz[], instances text[]) RETURNS SETOF uuid
LANGUAGE plpgsql AS 'BEGIN END'"""
REPORT_NO_INCIDENTS = """
CREATE FUNCTION ignore() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
CREATE TRIGGER ignore BEFORE INSERT ON outbox.incidents FOR EACH ROW EXECUTE FUNCTION ignore()"""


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


@pytest.mark.long
def test_crashes_lose_invent_reorder_and_repeat_nothing(start_system):
    figures, broken = trial.run(start_system(), THREE_HOT_ROWS, faults.CRASHES, seed=1)
    assert not broken
    assert figures["applied"] == figures["committed"] > 0


def test_the_trial_fails_once_ordering_and_deduplication_are_broken(start_system):
    sabotaged = start_system()
    sabotaged.sql(STAMP_AT_INSERT)
    sabotaged.sql(FORGET_CLAIMS)
    _, broken = trial.run(sabotaged, THREE_HOT_ROWS, [faults.kill_consumer_before_offset_commit], seed=1, events=1000)
    assert broken.keys() - {STALE} == {"out of order in Kafka", "applied out of order", "applied twice"}


@pytest.mark.parametrize("protocol", ["classic", pytest.param("consumer", marks=pytest.mark.long)])
def test_under_every_fault_each_event_is_applied_once_in_order_or_visibly_dead(start_system, protocol):
    schedule = trial.shuffled(faults.COMMON, len(faults.COMMON), protocol)
    figures, broken = trial.run(start_system(protocol), trial.MIXED, schedule, seed=protocol)
    print(figures)
    assert not broken
    assert figures["replayed after ValueError"]
    assert figures["discarded"]


@pytest.mark.long
@pytest.mark.parametrize("protocol", ["classic", "consumer"])
def test_restores_failovers_lost_logs_and_deploys_lose_and_reorder_nothing_silently(start_system, protocol):
    figures, broken = trial.run(start_system(protocol), trial.LIGHT, faults.RARE, seed=protocol)
    print(figures)
    assert not broken
    assert figures["lost transactions set aside"]
    assert figures["keys overtaken in a deploy"]


@pytest.mark.long
def test_the_trial_fails_without_fencing(start_system, monkeypatch):
    monkeypatch.setenv("OUTBOX_FENCED_TOPICS", "none")
    _, broken = trial.run(start_system(), THREE_HOT_ROWS, [faults.freeze_relay_with_unsent_messages] * 5, seed=1)
    assert broken.keys() == {STALE}


def publish_an_event_that_no_writer_committed(system, rng):
    """Its row is gone, just as that of a lost transaction is, but no loss explains it."""
    with psycopg.connect(system.settings.database_url) as connection:
        event = outbox.record(connection, "single", {"behaviour": "good", "release": 0}, key="k", type=FIRST_TYPE)
    system.wait_for(lambda: system.sql("SELECT 1 FROM outbox.sent_as(%s)", event), "the event to be sent")
    system.sql("DELETE FROM outbox.events WHERE id = %s", event)


@pytest.mark.long
@pytest.mark.parametrize(
    ("sabotage", "schedule", "expected"),
    [
        (NOTICE_NO_RESTORE, [rewinds.fail_over_to_lagging_replica], {"applied out of order"}),
        (
            FIND_NO_LOST_EVENTS,
            [rewinds.restore_dump_under_running_services, publish_an_event_that_no_writer_committed],
            {"lost transactions applied", "lost transactions not set aside", "invented in Kafka"},
        ),
        (
            REPORT_NO_INCIDENTS,
            [rewinds.lose_log_tails, deploys.deploy_new_type],
            {"partitions with a loss and no incident", "keys overtaken and not counted"},
        ),
    ],
    ids=["restores", "lost transactions", "incidents"],
)
def test_the_trial_fails_once_a_defence_against_a_silent_loss_is_broken(start_system, sabotage, schedule, expected):
    sabotaged = start_system()
    sabotaged.sql(sabotage)
    _, broken = trial.run(sabotaged, trial.LIGHT, schedule, seed=1)
    print(broken)
    assert broken.keys() >= expected
