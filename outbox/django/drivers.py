"""Django uses psycopg 3 if it can import it, and this package installs it, for the relay and the commands."""

import sys
from importlib import import_module

from outbox.errors import ConfigurationError


def keep_psycopg2() -> None:
    """Have Django go on using psycopg2. Call it in settings.py, since Django chooses once, when it first needs to."""
    own = sys.modules.get("psycopg")
    sys.modules["psycopg"] = None  # type: ignore[assignment]  # which makes importing it fail
    try:
        backend = import_module("django.db.backends.postgresql.base")
    finally:
        del sys.modules["psycopg"]
        if own:
            sys.modules["psycopg"] = own
    if backend.Database.__name__ != "psycopg2":
        raise ConfigurationError("Django has already chosen psycopg 3. Call keep_psycopg2() at the top of settings.py.")
