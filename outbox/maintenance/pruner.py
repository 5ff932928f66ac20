"""Delete old history, in batches that are short and leave the database idle most of the time."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from outbox.db.database import Rows
from outbox.maintenance.retention import PruneTask

BATCH_SECONDS = 0.05
FEWEST_ROWS, MOST_ROWS = 10, 5000
REST = 2  # after each batch, the caller waits this many times as long as the batch took

_START = datetime.min.replace(tzinfo=UTC)


class Batch(NamedTuple):
    what: str
    rows: int
    seconds: float


def prune(rows: Rows, tasks: list[PruneTask]) -> Iterator[Batch]:
    """Do the tasks, a batch of each in turn. The caller rests between batches."""
    running = [_batches(rows, task) for task in tasks if task.keep != "forever"]
    while running:
        batches = running.pop(0)
        if batch := next(batches, None):
            running.append(batches)
            yield batch


def _batches(rows: Rows, task: PruneTask) -> Iterator[Batch]:
    """A batch's size follows the time that the last took, because one large payload costs as much as many small."""
    after: datetime | None = _START
    limit = FEWEST_ROWS
    while after:
        values = {"keep": task.keep, "consumer": task.consumer, "after": after, "limit": limit}
        [(count, last, seconds)] = rows(task.statement, **values)
        yield Batch(task.what, count, seconds)
        after = last if count == limit else None
        limit = int(min(max(limit * BATCH_SECONDS / max(seconds, 0.001), FEWEST_ROWS), 4 * limit, MOST_ROWS))
