"""Rolling deploys, during which processes with different code share the work."""

import time
from datetime import UTC, datetime

from tests.chaos.system import CONSUMERS, FIRST_TYPE, RELAYS
from tests.support import released

HAS_WORKED = "SELECT 1 FROM effects WHERE recorded_at > %s AND pid = %s LIMIT 1"
PASSED_OVER = "SELECT 1 FROM outbox.unhandled_types WHERE type = %s"


def deploy_last_release_and_back(system, rng):
    """The release does not survive a loss in PostgreSQL or Kafka, so the consumers must be past any such fault."""
    system.wait_for_every_partition()
    for environment in (released.variables(), {}):
        for name in rng.sample(names := RELAYS + CONSUMERS, len(names)):
            _replace(system, name, environment)
        system.wait_for_every_partition()


def deploy_new_type(system, rng):
    """The writers record the type before any consumer has its handler, and go on until all have it."""
    system.wait_for_every_partition()
    system.new_type = new_type = f"{FIRST_TYPE}-{len(system.types)}"
    system.wait_for(lambda: system.sql(PASSED_OVER, new_type), "the new type to be passed over")
    time.sleep(rng.uniform(0, 1))
    system.types.append(new_type)
    for name in rng.sample(CONSUMERS, len(CONSUMERS)):
        _replace(system, name, {})
    system.new_type = None
    # A restore or a lost log that came in the middle of reading back would make the counts of overtaken keys moot.
    system.wait_for(lambda: not system.sql(PASSED_OVER, new_type), "the new type to be read back")


def _replace(system, name, environment):
    """A consumer is waited for until it works. A relay may only stand by, but it must have come up."""
    since = datetime.now(UTC)
    system.stop(name)
    system.start(name, **environment)
    pid = system.processes[name].pid
    if name in CONSUMERS:
        system.wait_for(lambda: system.sql_on_effects(HAS_WORKED, since, pid), f"{name} to work")
    else:
        system.wait_for(lambda: system.has_reported(name), f"{name} to start")
