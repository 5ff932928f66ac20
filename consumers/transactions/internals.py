"""Every use that a handler's transaction makes of SQLAlchemy's undocumented names, each with its reason."""

from sqlalchemy import Connection


def announce_commit(connection: Connection) -> None:
    """Call the engine's "commit" listeners now, and not again when SQLAlchemy is told of the commit.

    `Transaction.commit` calls them and then has the driver commit, with no hook in between. We need to act in between,
    because a listener may still write, or abort the transaction.
    """
    if listeners := connection.dispatch.commit:
        listeners(connection)
        connection.dispatch.commit = lambda _: None  # type: ignore[attr-defined]
