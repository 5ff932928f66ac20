"""A pending event in the relay's memory."""

from datetime import datetime

import msgspec

from outbox import wire


class Row(msgspec.Struct, gc=False):
    # The columns of the reader's query, in their order.
    request: int  # which of the page's requests it answers
    stamp: int
    id: str
    size: int
    key: bytes | None
    payload: bytes | None
    type: str | None  # None if somebody has deleted the event itself
    source: str
    time: str
    content_type: str | None
    extra_headers: str | None
    due: str | None
    deadline: str | None
    expires_at: float | None  # the deadline on the relay's clock
    hold: str | None  # "expired" or "waiting", if it must go to the held table and not to Kafka
    is_being_cancelled: bool = False  # by a transaction that may still commit or roll back

    overtaken: bool = False  # a higher stamp of its topic may have been read before it, which the audit allows for

    # Where Kafka has put it, once it has confirmed that.
    partition: int = -1
    offset: int = -1

    def ready_at(self) -> float:
        """When it was recorded or due, whichever is later."""
        return datetime.fromisoformat(max(self.time, self.due or "")).timestamp()

    def has_expired(self, now: float) -> bool:
        return self.expires_at is not None and self.expires_at <= now

    def drop_content(self) -> None:
        """Save memory once a producer has its own copy. A retry reads the row from the database again."""
        self.key = self.payload = self.type = self.content_type = self.extra_headers = None
        self.source = ""

    def headers(self, with_debezium_id: bool = False, origin: bytes = b"") -> dict[str, str | bytes | None]:
        """Raises ValueError for a row that `record()` cannot have written."""
        if self.type is None:
            raise ValueError("its row in the events table has been deleted")
        headers: dict[str, str | bytes | None] = {
            wire.SPEC_VERSION: b"1.0",
            wire.ID: self.id,
            wire.SOURCE: self.source,
            wire.TYPE: self.type,
            wire.TIME: self.time,
            wire.SEQUENCE: b"%019d" % self.stamp,  # CloudEvents compares sequences as text
        }
        if origin:
            headers[wire.ORIGIN] = origin
        if self.content_type:
            headers[wire.CONTENT_TYPE] = self.content_type
        if with_debezium_id:
            headers[wire.DEBEZIUM_ID] = self.id
        if self.due:
            headers[wire.DUE] = self.due
        if self.deadline:
            headers[wire.DEADLINE] = self.deadline
        if self.extra_headers:
            for name, value in wire.stored_headers(self.extra_headers).items():
                headers.setdefault(name, value)
        return headers
