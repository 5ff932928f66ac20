"""Handlers that use Flask-SQLAlchemy's `db.session` and models, as the application's views do."""

from collections.abc import Iterator
from contextlib import contextmanager

from flask import Flask
from sqlalchemy.orm import Session

from outbox.consumers.transactions.sessions import SessionFactory
from outbox.errors import ConfigurationError


def flask_sessions(app: Flask) -> SessionFactory:
    """A `session_factory` that gives each call an app context, in which `db.session` is the handler's session."""
    if not isinstance(app, Flask) or "sqlalchemy" not in app.extensions:
        raise ConfigurationError("flask_sessions takes the Flask app, after db.init_app(app).")

    @contextmanager
    def in_app_context() -> Iterator[Session]:
        with app.app_context():
            yield app.extensions["sqlalchemy"].session()

    return in_app_context
