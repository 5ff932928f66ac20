"""The transaction in which a handler's writes commit together with the claim on its event.

The rest of the consumer sees only `interface`. For SQLAlchemy, `backend` chooses between `sqlalchemy_sync` and
`sqlalchemy_async`, which runs the same steps on an event loop through an `async_driver`. `outbox.django` has the third
implementation. `sqlalchemy_sync` is the place to start reading:

- `commands` sends the claim and the COMMIT, and `guard` keeps the handler from ending the transaction in between.
- `sessions` gives the handler its session, and `joining` brings in the sessions that its code opens. Each has its own
  `connection` object, its own `local_settings`, and `savepoints` for its commits and rollbacks.
- `other_connections` refuses writes that would commit apart. Like `joining`, it acts only within a handler's `scope`.
- `commit_listeners` keeps the application's `after_commit` listeners waiting for the real COMMIT.
"""
