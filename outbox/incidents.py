"""The kinds of row in the incidents table, which consumers write and `outbox status` shows."""

from enum import StrEnum


class IncidentKind(StrEnum):
    REMOVED = "removed"
    """Kafka removed these offsets before the consumer had read them."""
    LOG_TRUNCATED = "log truncated"
    """Kafka lost messages that the consumer had read, somewhere among these offsets. It has read them again."""
    TOPIC_RECREATED = "topic recreated"
    """The topic was made again, and anything that the old one had after `last_offset` is gone unread."""
    NOT_REREAD = "not reread"
    """The consumer went back by itself, and left these out: they precede its start, or its record of them is pruned."""
    TYPE_MISSED = "type missed"
    """These events of type `subject` were passed over before it had a handler, and are too old to be read back."""
    TYPE_READ_BACK = "type read back"
    """These events of type `subject` were passed over during a deploy, and have been handled since."""
    GROUP_AHEAD = "group ahead"
    """The group's offset had passed these without this database, so the consumer has gone back for them."""
    GROUP_MOVED_BACK = "group moved back"
    """Somebody moved the group's offset back over these, and the consumer has followed."""
    SEEK_LOST = "seek lost"
    """A seek went back over these offsets, and the database has since been restored to a time before it."""
    LISTENER_FAILED = "listener failed"
    """A commit listener raised `events` times after handler `subject` had committed. `first_offset` is always 0."""
