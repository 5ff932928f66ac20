"""Check an installation, and name the fix for each fault. Nothing here changes PostgreSQL or Kafka.

`checks` runs every check on one `installation`. Those of `schema`, `sequences`, `privileges` and `postgres` read the
database, and those of `brokers`, `topics` and `replicas` read Kafka. Each yields `findings`.
"""
