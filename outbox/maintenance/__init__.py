"""What each service does in the background: write its heartbeat, and prune old history."""
