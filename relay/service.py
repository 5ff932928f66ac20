"""The relay as its callers see it: one leadership after another, until it is stopped."""

import logging
import re
import threading
import time
from contextlib import suppress

import psycopg

from outbox import backoff
from outbox.db import database
from outbox.errors import ConfigurationError
from outbox.lifecycle import process_name, require_real_threads, stop_on_signals
from outbox.monitoring.liveness import Liveness
from outbox.relay.leader import DatabaseSilent, HandedOver, Leadership
from outbox.relay.lease import LeaseLost
from outbox.relay.maintenance import RelayMaintenance
from outbox.relay.publishing.probe import probing
from outbox.relay.publishing.publisher import ProducerSilent
from outbox.relay.reading.visibility import EventsReappeared
from outbox.relay.state import RelayProgress
from outbox.relay.timers import cron
from outbox.relay.tuning import Tuning
from outbox.settings import Settings, current

log = logging.getLogger("outbox.relay")

HEALTHY_SECONDS = 10.0  # a leadership that lasted this long is followed by the next without a wait
_PASSING = (psycopg.Error, LeaseLost, HandedOver, DatabaseSilent, ProducerSilent, EventsReappeared)
# A failed connection has no SQLSTATE, so a wrong login can be told only by its text. If the server speaks another
# language this does not match, and the relay keeps trying and logs each refusal.
_WRONG_SETTINGS = re.compile(r"authentication failed|no password supplied|pg_hba|does not exist|permission denied")


class Relay:
    """Publishes committed events to Kafka. Run any number: one is active, and the others stand by."""

    def __init__(self, settings: Settings | None = None, *, tuning: Tuning | None = None) -> None:
        self.settings, self.tuning = settings or current(), tuning or Tuning()
        self.schedules = cron.read(self.settings)
        self.progress = RelayProgress(liveness=Liveness(self.tuning.livez_patience))
        self._name = process_name()
        self._stop = threading.Event()

    def run(self) -> None:
        """Publish until `stop`, SIGTERM or SIGINT, through outages of Kafka and PostgreSQL of any length.

        Raises an `OutboxError` for what waiting would not mend: an outdated schema, a login refused at the start, rows
        that its role cannot see, or a fault in the Kafka client. The events stay pending.
        """
        require_real_threads("The relay")
        self.settings.require("database_url")
        self.settings.require("bootstrap_servers")
        maintenance = RelayMaintenance(self.settings, self._name, self.progress, self.tuning)
        probe = probing(self.settings, self.progress)
        with stop_on_signals(self._stop), probe, maintenance.running(), suppress(backoff.Interrupted):
            while not self._stop.is_set():
                backoff.until_it_works("Not publishing", _is_passing, self._stop)(self._serve)

    def stop(self) -> None:
        """Have `run` finish what it has loaded, hand over the lease, and return. Safe from any thread."""
        self._stop.set()

    def _serve(self) -> None:
        started = time.monotonic()
        try:
            Leadership(self.settings, self.schedules, self._name, self.progress, self.tuning).serve(self._stop)
        except _PASSING as error:
            reason = database.describe(error)
            if not self.progress.connected and _WRONG_SETTINGS.search(reason):
                raise ConfigurationError(f"PostgreSQL refuses the relay: {reason}. Check database_url.") from None
            if time.monotonic() - started < HEALTHY_SECONDS:
                raise
            log.warning("Starting again: %s.", reason)


def _is_passing(error: BaseException) -> bool:
    return isinstance(error, _PASSING)
