"""`outbox catalog`: the application's events as an AsyncAPI `document`, and the `changes` since an earlier one."""
