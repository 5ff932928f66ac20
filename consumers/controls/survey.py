"""Say what a seek will do, by reading the messages that it goes over and looking each one up."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from outbox.consumers.controls.group import GroupTopic
from outbox.consumers.controls.moves import Move
from outbox.consumers.messages.envelope import Envelope
from outbox.consumers.storage.store import Store, as_json
from outbox.monitoring.subscriptions import matches

MOST_MESSAGES = 500_000  # that are read. More would keep the operator waiting

_TYPES = "SELECT type FROM {schema}.subscriptions WHERE consumer = %(consumer)s AND topic = %(topic)s"
_EXTERNAL = """
SELECT report -> 'external' FROM {schema}.processes WHERE consumer = %(consumer)s ORDER BY started_at DESC LIMIT 1"""
_STATES = """
SELECT CASE
    WHEN EXISTS (
        SELECT FROM {schema}.parked WHERE event_id = e.id AND consumer = %(consumer)s AND source = e.source
        UNION ALL
        SELECT FROM {schema}.cancellations WHERE event_id = e.id
        OFFSET 0
    ) OR {schema}.is_erased(lane, id, at) THEN 'settled'
    WHEN EXISTS (
        SELECT FROM {schema}.processed_events
        WHERE event_id = e.id AND consumer = %(consumer)s AND source = e.source OFFSET 0
    ) THEN 'processed'
    WHEN at <= (SELECT pruned_up_to FROM {schema}.consumers WHERE name = %(consumer)s) THEN 'pruned'
    ELSE 'new'
END
FROM json_to_recordset(%(given)s::json) AS e (n integer, lane bigint, id text, source text, at timestamptz)
ORDER BY n"""


@dataclass
class SeekPlan:
    """Only events that the consumer has a handler for are counted, and each once, however many copies Kafka has."""

    offsets: dict[int, tuple[int, int]]  # by partition: the position, and where it goes
    skipped: int = 0  # that now will not run
    repeated: int = 0  # that will run once more
    first_runs: int = 0  # that it had passed without running them, and that now will
    too_old: int = 0  # that may or may not have run, since their records are pruned. Without `again` they are left out
    uncounted: int = 0  # further offsets, which were too many to read
    # How many calls each @external handler will repeat. None if it last ran a release that does not list them.
    repeated_calls: dict[str, int] | None = field(default_factory=dict)


class Survey:
    def __init__(self, store: Store, group: GroupTopic) -> None:
        self._store, self._group, self._room = store, group, MOST_MESSAGES
        with store.statements() as rows:
            self._types = [pattern for (pattern,) in rows(_TYPES, consumer=group.consumer, topic=group.topic)]
            listed = next((it for (it,) in rows(_EXTERNAL, consumer=group.consumer)), None)
        self._knows_handlers = listed is not None
        self._external = {pattern: name for topic, pattern, name in listed or () if topic == group.topic}
        self._seen: set[tuple[str, str]] = set()
        self._calls = Counter[str]()

    def plan(self, moves: dict[int, Move]) -> SeekPlan:
        plan = SeekPlan({number: (move.standing.offset, move.goes_to) for number, move in moves.items()})
        for number, move in moves.items():
            self._read(number, move, plan)
        again = any(move.again for move in moves.values())
        if again and plan.uncounted:  # any of them may have calls among those
            self._calls.update(dict.fromkeys(self._external.values(), 0))
        plan.repeated_calls = dict(self._calls) if self._knows_handlers or not again else None
        return plan

    def _read(self, number: int, move: Move, plan: SeekPlan) -> None:
        offsets = move.skips or move.rereads
        reached, position = offsets.start, move.standing.offset
        if offsets and self._room > 0:
            with closing(self._group.pages(number, offsets)) as pages:
                for page in filter(None, pages):
                    for envelope, state in self._states(page):
                        self._count(plan, move, envelope, state, was_passed=envelope.offset < position)
                    reached, self._room = page[-1].offset + 1, self._room - len(page)
                    if self._room <= 0:
                        break
                else:
                    return
        plan.uncounted += len(range(reached, offsets.stop))

    def _states(self, page: list[Envelope]) -> list[tuple[Envelope, Any]]:
        first_copies = []
        for it in page:
            if (it.source, it.id) not in self._seen and any(matches(pattern, it.type) for pattern in self._types):
                self._seen.add((it.source, it.id))
                first_copies.append(it)
        given = [
            {"n": n, "lane": it.lane, "id": it.id, "source": it.source, "at": it.event_time}
            for n, it in enumerate(first_copies)
        ]
        found = self._store.rows(_STATES, consumer=self._group.consumer, given=as_json(given))
        return [(it, state) for it, (state,) in zip(first_copies, found, strict=True)]

    def _count(self, plan: SeekPlan, move: Move, envelope: Envelope, state: str, *, was_passed: bool) -> None:
        if not (move.again or was_passed):
            plan.skipped += state in ("new", "pruned")
        elif move.again and state in ("processed", "pruned"):
            plan.repeated += 1
            self._calls.update(name for pattern, name in self._external.items() if matches(pattern, envelope.type))
        elif was_passed:
            plan.first_runs += state == "new"
            plan.too_old += state == "pruned"
