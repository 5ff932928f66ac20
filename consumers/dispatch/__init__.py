"""Step 2: the state that a consumer's threads share, and the hand-out of jobs to its workers."""
