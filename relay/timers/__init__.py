"""Step 0: turn time into pending events, from delayed events that are due and from cron schedules."""
