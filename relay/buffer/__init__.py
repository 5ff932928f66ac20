"""Step 2: the events in memory, and which of them may be sent now."""
