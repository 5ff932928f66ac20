"""`make bench`: the outbox and its peers in turn, on one PostgreSQL and one real Kafka."""
