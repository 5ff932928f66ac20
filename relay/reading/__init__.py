"""Step 1: read pending events from PostgreSQL into the buffer."""
