"""The sidecar that publishes committed events to Kafka.

An event's path: `reader` loads it into the `buffer`, where `topic` decides when it may go; `publisher` hands it to
a `producer`; `marker` moves it to the sent table, or `holds` keeps it with the reason it cannot be sent.
The `timers` make `delayed` events pending, and fire the `schedules` at the instants that `cron` gives.
"""

from outbox.relay.service import Relay

__all__ = ["Relay"]
