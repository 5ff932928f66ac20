"""Move a consumer's positions in one topic.

A seek pauses the topic, and waits until no process has a call running. One transaction then moves every partition and
ends that pause. So no event from before the seek can finish after it, and a command that is killed has moved nothing.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, Literal

from sqlalchemy import Engine, exc

from outbox.consumers.controls import target
from outbox.consumers.controls.group import GroupTopic
from outbox.consumers.controls.moves import Move, Standing
from outbox.consumers.controls.pausing import WAIT_SECONDS, wait_until_obeyed
from outbox.consumers.controls.remembering import remember
from outbox.consumers.controls.survey import SeekPlan, Survey
from outbox.consumers.intake.logs import with_sample
from outbox.consumers.storage import actions, incidents, positions, starts
from outbox.consumers.storage.operating import opened_store
from outbox.consumers.storage.store import Store, as_json
from outbox.db.database import Rows
from outbox.errors import OutboxError
from outbox.settings import current

Destination = Literal["earliest", "now"] | datetime | int

SPARE_SECONDS = 60  # that the pause lasts beyond the wait, for asking Kafka and writing
OWNER = "seek"  # which no assignment is, so none that is older can store a position again

_DROP_ENDED = "DELETE FROM {schema}.pauses WHERE consumer = %(consumer)s AND ends_at <= now()"
_PAUSE = """
INSERT INTO {schema}.pauses (consumer, topic, is_for_seek, ends_at, who, reason)
VALUES (%(consumer)s, %(topic)s, true, now() + %(seconds)s * interval '1 second', %(who)s, 'a seek is under way')
ON CONFLICT DO NOTHING RETURNING id::text"""
# The margin keeps a process from seeing the pause end before this transaction has committed.
_END_PAUSE = """
DELETE FROM {schema}.pauses WHERE consumer = %(consumer)s AND id = %(id)s::uuid
RETURNING now(), ends_at > clock_timestamp() + interval '15 seconds' AS is_in_force"""
_HOLDING = """
SELECT count(*) FROM {schema}.parked JOIN json_to_recordset(%(given)s::json) AS given (number integer, target bigint)
    ON kafka_partition = number AND kafka_offset >= target
WHERE state IN ('waiting', 'retrying', 'dead') AND consumer = %(consumer)s AND topic = %(topic)s AND holds"""


def seek(
    name: str,
    *,
    topic: str,
    to: Destination,
    partition: int | None = None,
    again: bool = False,
    dry_run: bool = False,
    confirm: Callable[[SeekPlan], object] | None = None,
    wait: float = WAIT_SECONDS,
    who: str | None = None,
    engine: Engine | None = None,
) -> SeekPlan:
    """Have the consumer go on from "earliest", "now", a time of publishing, or one partition's offset.

    Going forwards skips events. Going back runs only those that were never processed, unless `again`, which runs each
    once more. `confirm` is shown what will be done, and nothing is unless it returns true. If running calls have not
    ended within `wait` seconds, it raises and changes nothing.
    """
    _check(to, partition, wait)
    with opened_store(engine) as store:
        with store.statements() as rows:
            consumer = _stored_name(rows, name, topic)
        group = GroupTopic(consumer, topic, current())
        with group.opened():
            shown = _moves(store, group, to, partition, again)
            _require_possible(store.rows, group, shown)
            plan = Survey(store, group).plan(shown)
            if dry_run:
                return plan
            if confirm and not confirm(plan):
                raise OutboxError("It was not confirmed, so nothing has changed.")
            with _stopped(store, name, topic, wait, who) as pause_id:
                moves = _brought_up_to_date(store, group, shown)
                plan.offsets = {number: (it.standing.offset, it.goes_to) for number, it in moves.items()}
                details = {"to": to, "again": again or None, "offsets": plan.offsets}
                _apply(store, group, moves, pause_id, who, details)
    return plan


def _check(to: object, partition: int | None, wait: float) -> None:
    if not 0 <= wait < math.inf:
        raise OutboxError("The wait must be a number of seconds, from 0 up.")
    if isinstance(to, datetime) and to.utcoffset() is not None:
        if to > datetime.now(UTC):
            raise OutboxError('That time has yet to come. Seek to "now", or pause the consumer until then.')
    elif type(to) is int:
        if partition is None:
            raise OutboxError("An offset is a place in one partition. Give the partition too.")
    elif to not in ("earliest", "now"):
        raise OutboxError('Seek to "earliest", "now", a time with a time zone, or an offset.')


def _stored_name(rows: Rows, name: str, topic: str) -> str:
    it = target.find(rows, name)
    it.require_current_release()
    it.require_topic(topic)
    return it.stored


def _moves(store: Store, group: GroupTopic, to: Destination, partition: int | None, again: bool) -> dict[int, Move]:
    numbers = range(group.partition_count())
    if partition is not None and partition not in numbers:
        raise OutboxError(f"Topic {group.topic} has no partition {partition}. It has 0 to {numbers[-1]}.")
    standings = group.standings(store, numbers if partition is None else [partition])
    if again or partition is not None:
        _require_begun(store.rows, group, standings)
    at = group.offsets_at(standings, to) if isinstance(to, datetime) else {}
    return {number: Move(it, _offset(at.get(number, to), it), again) for number, it in standings.items()}


def _require_begun(rows: Rows, group: GroupTopic, standings: dict[int, Standing]) -> None:
    """A stored position overrules `start`. Only a plain seek of the whole topic says where to begin in its place."""
    start = starts.load(rows, group.consumer, [group.topic]).get(group.topic)
    unread = [number for number, it in standings.items() if not (it.stored or it.commit)]
    if start and unread and (start.partitions is None or min(unread) < start.partitions):
        raise OutboxError(
            f"The consumer has yet to begin on {group.topic} at its `start`, and this would make it read older events. "
            "Let it begin first, or seek the whole topic without running events again."
        )


def _offset(to: Destination, standing: Standing) -> int:
    log = standing.log
    if not isinstance(to, int):
        return log.start if to == "earliest" else log.end
    if not log.start <= to <= log.end:
        raise OutboxError(f"Kafka does not have offset {to} in that partition. Give one from {log.start} to {log.end}.")
    return to


def _brought_up_to_date(store: Store, group: GroupTopic, shown: dict[int, Move]) -> dict[int, Move]:
    """The targets stay those that were shown, so that "now" does not skip what has come since."""
    moves = {}
    for number, standing in group.standings(store, shown).items():
        before, log = shown[number], standing.log
        if log.topic_id != before.standing.log.topic_id or log.end < before.standing.log.end:
            raise OutboxError(f"Topic {group.topic} has changed in Kafka meanwhile. Nothing has moved. Try again.")
        moves[number] = Move(standing, max(before.target, log.start), before.again)
    return moves


def _require_possible(rows: Rows, group: GroupTopic, moves: dict[int, Move]) -> None:
    for number, move in moves.items():
        move.check(f"partition {number} of {group.topic}")
    # A parked event goes before whatever its key reads from Kafka, and so would overtake its key's earlier events.
    given = [{"number": number, "target": move.target} for number, move in moves.items() if move.again]
    if given and (count := rows(_HOLDING, consumer=group.consumer, topic=group.topic, given=as_json(given))[0][0]):
        raise OutboxError(
            f"{count:,} of the events to run again are dead, retrying or waiting, and would go before earlier events "
            "of their keys. Replay or discard them, or let their retries end, and then seek. "
            f"See `outbox dead list --consumer {group.consumer} --topic {group.topic}`, also with `--state retrying`."
        )


@contextmanager
def _stopped(store: Store, name: str, topic: str, wait: float, who: str | None) -> Iterator[str]:
    """Pause the topic, and give the id of the pause once no call is running."""
    with store.statements() as rows:
        consumer = _stored_name(rows, name, topic)
        rows(_DROP_ENDED, consumer=consumer)
        made = rows(_PAUSE, consumer=consumer, topic=topic, seconds=wait + SPARE_SECONDS, who=actions.author(who))
    if not made:
        raise OutboxError(
            f"Another seek of {topic} is under way. If its command was killed, that ends by itself in a few minutes."
        )
    try:
        if busy := wait_until_obeyed(store, consumer, made[0][0], wait):
            raise OutboxError(
                f"Process {busy} has not stopped for the seek within {wait:g} s, so nothing has moved. "
                "A call may still be running. Try again with a longer wait."
            )
        yield made[0][0]
    except BaseException:
        with suppress(exc.SQLAlchemyError):  # it then ends by itself
            store.rows(_END_PAUSE, consumer=consumer, id=made[0][0])
        raise


def _apply(
    store: Store, group: GroupTopic, moves: dict[int, Move], pause_id: str, who: str | None, details: dict[str, Any]
) -> None:
    consumer, topic = group.consumer, group.topic
    samples = group.samples_at({n: it.goes_to - 1 for n, it in moves.items() if it.goes_to > it.standing.log.start})
    with store.statements() as rows:
        _stored_name(rows, consumer, topic)
        _require_possible(rows, group, moves)
        for asked_at in {rerun.asked_at for move in moves.values() if (rerun := move.interrupted)}:
            remember(rows, consumer, asked_at)
        ended = rows(_END_PAUSE, consumer=consumer, id=pause_id)
        if not (ended and ended[0].is_in_force):
            raise OutboxError("The seek took too long, or the database was restored. Nothing has moved. Try again.")
        new = {number: move.position(ended[0].now) for number, move in moves.items()}
        new |= {
            number: new[number]._replace(samples=with_sample(new[number].samples, it)) for number, it in samples.items()
        }
        positions.take(rows, consumer, OWNER, {(topic, number): it for number, it in new.items()})
        for number, move in moves.items():
            incidents.report(rows, consumer, (topic, number), move.standing.start.incidents)
            if move.rereads:
                incidents.repaired_from(rows, consumer, (topic, number), move.target)
        actions.record(rows, "seek", who=who, consumer=consumer, topic=topic, **details)
    group.offer({number: moves[number].commit(it) for number, it in new.items()})
