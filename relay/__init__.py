"""The service that publishes committed events to Kafka.

When a transaction commits, a trigger gives each of its events a stamp, which is the next number of one sequence, and
adds a row to the pending table. The relay's job is to empty that table into Kafka, in stamp order for each key.

Any number of relays may run. The one that has the `lease` publishes, and its time with the lease is a leadership.
`service` runs one leadership after another, and `leader` starts its threads. An event passes through these in turn:

0. `timers`: only for a delayed event or a schedule's run, which becomes pending when its time comes.
1. `reading`: the reader loads pending rows, a page at a time.
2. `buffer`: a page is cut into chunks, one for each partition. A chunk waits in memory until it can be sent without
   overtaking an earlier one. `topics` has asked Kafka which partitions there are.
3. `publishing`: a publisher hands the chunk to a Kafka producer, and hears the delivery reports.
4. `results`: the marker moves confirmed events to the sent table. One that cannot be sent goes to the held table.

A row stays pending until the last step. So the remedy for any failure is to forget it, and read it again.
"""

from outbox.relay.service import Relay

__all__ = ["Relay"]
