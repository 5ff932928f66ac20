"""Step 1: read messages from Kafka, and keep each partition's position.

`naming` finds the group to join. The `poller` runs all of this on one thread.

- For a partition that it is given, `loading` reads the stored position, `starting` compares that with Kafka, and the
  result is an `assignment`. If the consumer has never read it, `first_offsets` finds where its `start` lies.
- Messages come from the `client`. `verifying` checks them against the `logs`, `routing` finds each one's handler, and
  `screening` takes out those that a restore has made unsafe. The rest go to the dispatcher.
- At a message whose key has moved, `moved_keys` keeps the partition waiting until `group_progress` shows that the
  key's old partitions are finished.
- `saving` stores the position as the dispatcher finishes them.
"""
