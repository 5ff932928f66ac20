"""Give a consumer another name. Nothing moves: the new name is an alias of the one that its rows are stored under."""

from sqlalchemy import Engine

from outbox.consumers.controls import target
from outbox.consumers.storage import actions, names
from outbox.consumers.storage.operating import opened_store
from outbox.errors import OutboxError
from outbox.message import is_topic

_TAKE_BACK = "UPDATE {schema}.consumer_names SET named_at = clock_timestamp() WHERE name = %(name)s RETURNING name"


def rename(old: str, new: str, *, who: str | None = None, engine: Engine | None = None) -> str:
    """Make `Consumer(new)` the same consumer as `Consumer(old)`. Do it before you deploy the new name.

    The positions, the processed and parked events, the Kafka group and the idempotency keys stay as they are, and
    processes of either name can run side by side. Returns the stored name, which is also the group's.
    """
    if not is_topic(new):
        raise OutboxError("A consumer's name is 1 to 249 ASCII letters, digits, '.', '_' or '-'.")
    if new == old:
        raise OutboxError("The two names are the same.")
    with opened_store(engine) as store, store.statements() as rows:
        owner = names.owner_of(rows, new)
        it = target.find(rows, old)
        it.require_current_release()
        if owner not in (None, it.stored):
            raise OutboxError(
                f"The name {new!r} belongs to another consumer that has run on this database, and the two histories "
                "cannot be joined. Choose another name, and rename before you deploy it."
            )
        if not rows(_TAKE_BACK, name=new):
            names.give(rows, new, it.stored)
        actions.record(rows, "rename", who=who, consumer=it.stored, to=new)
    return it.stored
