"""Handlers that use Flask-SQLAlchemy's `db.session` and models, as the application's views do."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from flask import Flask
from flask_sqlalchemy.session import Session as FlaskSession
from sqlalchemy import event
from sqlalchemy.orm import Session

from outbox.consumers.transactions.sessions import SessionFactory
from outbox.errors import ConfigurationError, TransactionError

_handlers_session = ContextVar[Session]("handlers_session")


def flask_sessions(app: Flask) -> SessionFactory:
    """A `session_factory` that gives each call an app context, in which `db.session` is the handler's session."""
    if not isinstance(app, Flask) or "sqlalchemy" not in app.extensions:
        raise ConfigurationError("flask_sessions takes the Flask app, after db.init_app(app).")

    @contextmanager
    def in_app_context() -> Iterator[Session]:
        with app.app_context():
            token = _handlers_session.set(session := app.extensions["sqlalchemy"].session())
            try:
                yield session
            finally:
                _handlers_session.reset(token)

    return in_app_context


@event.listens_for(FlaskSession, "before_commit")
def _refuse_other_sessions(session: Session) -> None:
    """Code that was a background task often pushes its own context, where `db.session` is a different session."""
    if _handlers_session.get(session) is not session:
        raise TransactionError(
            "This db.session is not the handler's, so it would commit apart from the event, and again on a retry. "
            "Remove the handler's `with app.app_context():` or `db.session.remove()`. It already has a context."
        )
