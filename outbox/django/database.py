"""An entry of DATABASES, as the `database_url` of the connections that Django does not make."""

from functools import partial

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from outbox.errors import ConfigurationError
from outbox.settings import Settings


def checked(alias: str) -> BaseDatabaseWrapper:
    """A new wrapper of that entry. It has not connected."""
    if alias not in connections.settings:
        raise ConfigurationError(f"DATABASES has no {alias!r}. It has: {', '.join(connections.settings)}.")
    wrapper = connections.create_connection(alias)
    if wrapper.vendor != "postgresql":
        raise ConfigurationError(f"The outbox needs PostgreSQL, and DATABASES[{alias!r}] is {wrapper.vendor}.")
    return wrapper


def url(alias: str = DEFAULT_DB_ALIAS) -> str:
    """Ask again for each connection: a test runner changes the name, and some backends sign a short-lived password."""
    from psycopg.conninfo import make_conninfo
    from psycopg.pq import Conninfo

    wrapper, known = checked(alias), {option.keyword.decode() for option in Conninfo.get_defaults()}
    given = wrapper.get_connection_params()
    parameters = {name: value for name, value in given.items() if name in known}  # the rest are for Django's driver
    if role := wrapper.settings_dict["OPTIONS"].get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        parameters["options"] = f"{parameters.get('options', '')} -c role={escaped}".lstrip()
    return make_conninfo(**parameters)


def settings_for(alias: str, settings: Settings) -> Settings:
    return settings.model_copy(update={"database_url": partial(url, alias)})
