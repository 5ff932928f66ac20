"""Wait until no process can still act on a copy of an erased event that it has in memory."""

import time

from outbox.consumers.controls.erasure.clearing import REVOKED_TERM
from outbox.consumers.controls.pausing import LOOK_EVERY
from outbox.consumers.storage.store import Store
from outbox.errors import OutboxError

# claim() reads this sequence first, and so has a lock on it until the handler's transaction ends. Nothing shows which
# event a transaction has claimed until it commits, so these are the calls for every key.
_RUNNING_CALLS = """
SELECT virtualtransaction FROM pg_locks
WHERE relation = '{schema}.pruning_up_to'::regclass AND granted
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""

# A relay takes the lease again only after its last leadership has closed its producers. One that has died never does.
_RELAY_IS_UNAWARE = "SELECT 1 FROM {schema}.lease WHERE term = %(term)s::uuid AND expires_at > now()"


def wait(store: Store, deadline: float) -> None:
    """Call it once the erasure has committed. Any call that starts from then on sees it."""
    calls = set(store.rows(_RUNNING_CALLS))
    while (is_unaware := store.rows(_RELAY_IS_UNAWARE, term=REVOKED_TERM)) or calls:
        if time.monotonic() >= deadline:
            cause = "the relay may still have a copy in memory" if is_unaware else "a call that began before is running"
            raise OutboxError(f"The key is erased from the tables, but {cause}. Erase again to go on waiting.")
        time.sleep(LOOK_EVERY)
        calls &= set(store.rows(_RUNNING_CALLS))
