"""Step 3: hand events to Kafka, and hear its delivery reports."""
