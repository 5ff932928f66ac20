"""What consumers could not read, or had to go back for: each incident in words, with its fix."""

import shlex
from dataclasses import dataclass
from datetime import datetime

from outbox.db.database import Rows
from outbox.errors import OutboxError
from outbox.incidents import IncidentKind

# Operators see and type only the last group of the UUID.
_INCIDENTS = """
SELECT consumer, topic, kafka_partition, kind, first_offset, last_offset, right(id::text, 12), subject, events,
       overtaken_keys, happened_at
FROM {schema}.incidents ORDER BY consumer, topic, kafka_partition, first_offset, kind, subject"""
_DISMISS = """
DELETE FROM {schema}.incidents WHERE right(id::text, 12) = %(id)s
RETURNING consumer, topic, kafka_partition, kind, first_offset, last_offset, right(id::text, 12), subject, events,
          overtaken_keys, happened_at"""

_REPAIR = (
    "Run `outbox audit --repair`, which sends again the events that this database still has. "
    "Any others must come from their producer; once they have, or if they are not needed, run {dismiss}."
)
_REWIND = (
    "To fetch them, run {rewind}. Events whose processed_events rows are pruned run only with --again, and may have "
    "been handled already. To go without them, run {dismiss}."
)
_UNRECORDED = "Start the consumer, or let it catch up, so that it records this. Then run `outbox audit --repair`."

# kind: (what happened, the fix)
_WORDS: dict[str, tuple[str, str]] = {
    IncidentKind.REMOVED: ("Kafka removed {place} before {who} had handled them.", _REPAIR),
    IncidentKind.LOG_TRUNCATED: (
        "Kafka lost messages among {place}, which {who} had read, and any that came after them.",
        _REPAIR,
    ),
    IncidentKind.TOPIC_RECREATED: (
        "The topic was made again after {who} had read {place}. Whatever the old one had beyond that is gone unread.",
        _REPAIR,
    ),
    IncidentKind.NOT_REREAD: (
        "When {who} went back to read again, it left out {place}: they precede its start, or its record is pruned.",
        _REWIND,
    ),
    IncidentKind.TYPE_MISSED: (
        "Before {who} had a handler for type {subject}, it passed over {events} of that type, among {place}.",
        _REWIND,
    ),
    IncidentKind.TYPE_READ_BACK: (
        "During a deploy {who} passed over {events} of type {subject}, among {place}, and has read them back.",
        "Check the effects of that type's events on those keys, and run {dismiss}.",
    ),
    IncidentKind.GROUP_AHEAD: (
        "The group's offset had passed {place} without this database, as after a restore, so {who} went back for them.",
        "",
    ),
    IncidentKind.GROUP_MOVED_BACK: ("The group's offset was moved back over {place}, and {who} followed.", ""),
    IncidentKind.SEEK_LOST: (
        "A seek of {who} back over {place} was lost in a restore of the database.",
        "Seek again if it is still wanted. Then run {dismiss}.",
    ),
    IncidentKind.LISTENER_FAILED: (
        "A commit listener has raised {times} after handler {subject} of {who} had committed, in {partition}.",
        "The events are not retried. Find the errors in the consumer's log, make up what the listener should have "
        "done, and run {dismiss}. Work that must happen belongs in an @external handler.",
    ),
}
_OF_A_LATER_RELEASE = ("An incident of kind {kind!r} concerns {who}, at {place}.", "Upgrade this tool to see the fix.")


@dataclass(frozen=True)
class Incident:
    consumer: str
    topic: str
    partition: int
    kind: str  # an IncidentKind
    first_offset: int
    last_offset: int  # inclusive
    id: str | None = None  # None if it was seen in Kafka's offsets, and the consumer has yet to record it
    subject: str = ""
    events: int | None = None
    overtaken_keys: int = 0
    happened_at: datetime | None = None
    present_name: str | None = None  # the consumer's, if it has been renamed

    @property
    def is_problem(self) -> bool:
        """Otherwise it is a note: the consumer has put it right by itself."""
        if self.kind == IncidentKind.TYPE_READ_BACK:
            return self.overtaken_keys > 0
        return self.kind not in (IncidentKind.GROUP_AHEAD, IncidentKind.GROUP_MOVED_BACK)

    @property
    def text(self) -> str:
        text = self._filled(_WORDS.get(self.kind, _OF_A_LATER_RELEASE)[0])
        if self.overtaken_keys:
            return f"{text} For {counted(self.overtaken_keys, 'key')}, later events had been handled first."
        return text

    @property
    def fix(self) -> str:
        """Empty for a note."""
        if self.id is None:
            return _UNRECORDED
        return self._filled(_WORDS.get(self.kind, _OF_A_LATER_RELEASE)[1]) if self.is_problem else ""

    def _filled(self, template: str) -> str:
        partition = f"partition {self.partition} of {self.topic}"
        offsets = f"offsets {self.first_offset} to {self.last_offset}" if self.last_offset >= 0 else "nothing"
        name = self.present_name or self.consumer
        return template.format(
            who=f"consumer {name}",
            kind=self.kind,
            subject=self.subject,
            partition=partition,
            place=f"{offsets} in {partition}",
            events="events" if self.events is None else counted(self.events, "event"),
            times=counted(self.events or 1, "time"),
            rewind=f"`{rewind_command(name, self.topic, self.partition, self.first_offset)}`",
            dismiss=f"`outbox status --dismiss {self.id}`",
        )


def read(rows: Rows) -> list[Incident]:
    return [Incident(*row) for row in rows(_INCIDENTS)]


def dismiss(rows: Rows, incident_id: str) -> Incident:
    if not (incident_id.isalnum() and incident_id.isascii() and (found := rows(_DISMISS, id=incident_id.lower()))):
        raise OutboxError(f"No incident has the id {incident_id!r}. It may have been repaired. See `outbox status`.")
    return Incident(*found[0])


def rewind_command(consumer: str, topic: str, partition: int, offset: int) -> str:
    place = ["--topic", topic, "--partition", str(partition), "--to", str(offset)]
    return shlex.join(["outbox", "consumer", "seek", consumer, *place])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
