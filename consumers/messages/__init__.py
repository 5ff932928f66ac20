"""A Kafka message as every step sees it: its identity, its times and its payload."""
