"""Find out what the buffer must know of each Kafka topic: its partitions, its size limit, and whether to fence it."""
