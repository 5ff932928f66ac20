"""Step 1: read messages from Kafka, and decide where in each partition to read from."""
