"""Step 3: call a job's handler, and work out what becomes of its events."""
