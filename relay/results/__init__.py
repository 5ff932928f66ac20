"""Step 4: store each event's result, which is sent, or held with the reason."""
