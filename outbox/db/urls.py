"""Read `database_url`, whichever driver it was written for, as libpq's parameters."""

import re
from typing import Any
from urllib.parse import parse_qsl

import psycopg
from psycopg.conninfo import conninfo_to_dict

from outbox.errors import ConfigurationError
from outbox.settings import Settings, suggestion

# With these, libpq gives up on a server that has vanished in seconds. Linux alone takes a quarter of an hour or more.
NETWORK_TIMEOUTS = {
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "3",
    "keepalives_count": "3",
    "tcp_user_timeout": "20000",
}
# The URL overrides each of these.
_DEFAULTS = NETWORK_TIMEOUTS | {
    "target_session_attrs": "read-write",  # finds the primary among several hosts
    "application_name": "outbox",
    "client_encoding": "utf8",
}
_BAD_URL = (
    "database_url is not a PostgreSQL URL. Write postgresql://user:password@host:5432/database, "
    "with any '@', '/' or '%' in the password percent-encoded, and only libpq's parameters after '?'."
)
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"
_URL = re.compile(
    r"(?i:(?:jdbc:)?postgres(?:ql)?)(?P<driver>\+\w+)?://(?P<login>[^@/]*@)?(?P<place>[^?]*)(?:\?(?P<query>.*?)&?)?"
)
_HOST = re.compile(r"^(\[.+\]|[^:]*|.*?(?=$))(?::(\d+))?$", re.DOTALL)  # more colons: IPv6, or a socket's folder
_RENAMED = {"database": "dbname", "timeout": "connect_timeout", "unix_sock": "host"}
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_SSL_SWITCH = dict.fromkeys(("true", "1", "on"), "require") | dict.fromkeys(("false", "0", "off"), "disable")
# These tune another client's caches and pools, or name a default schema, which our statements never rely on.
_FOR_OTHER_DRIVERS = {
    *("prepared_statement_cache_size", "statement_cache_size", "max_cached_statement_lifetime"),
    *("max_cacheable_statement_size", "command_timeout", "async_fallback", "prepare_threshold", "prepareThreshold"),
    *("pgbouncer", "connection_limit", "pool_timeout", "schema", "currentSchema", "search_path"),
}


def parameters(settings: Settings) -> dict[str, Any]:
    try:
        given = _parsed(_unquoted(settings.require("database_url")))
    except (psycopg.Error, ValueError):
        raise ConfigurationError(_BAD_URL) from None  # libpq's message quotes the URL
    for name in given.keys() & {"host", "hostaddr", "port"}:  # libpq keeps the space in "db1, db2" as part of a name
        given[name] = ",".join(each.strip() for each in str(given[name]).split(","))
    # Part of a password with an unescaped '@' or '/' is parsed as another parameter, which connection errors print.
    names = " ".join(str(value) for name, value in given.items() if name not in ("password", "sslpassword"))
    if re.search(r"(?i)(password|pwd)=", names) or re.search("[@&;=]", str(given.get("host", ""))[1:]):
        raise ConfigurationError(_BAD_URL)
    if not re.fullmatch(r"[\d,]*", str(given.get("port", ""))):
        raise ConfigurationError(_BAD_URL)
    if given.get("sslmode", "prefer") not in _SSL_MODES:
        raise ConfigurationError(f"In database_url, ssl or sslmode must be one of {', '.join(_SSL_MODES)}.")
    return _DEFAULTS | given


def _unquoted(url: str) -> str:
    """An env file can pass its quotes on as part of the value."""
    inner = url[1:-1].strip()
    return inner if inner and url[0] in _QUOTES and url[-1] in _QUOTES else url


def _parsed(url: str) -> dict[str, Any]:
    """libpq reads everything before the '?'. What follows may be written for another driver."""
    if not (parts := _URL.fullmatch(url)):
        return conninfo_to_dict(url)  # such as "host=db dbname=shop"
    if "@" in parts["place"]:
        raise ConfigurationError(_BAD_URL)
    given = conninfo_to_dict(f"postgresql://{parts['login'] or ''}{parts['place']}".replace(" ", "%20"))
    query = parts["query"] or ""
    # '+' is itself to libpq, and a space to SQLAlchemy, which also writes `options` that way.
    if not parts["driver"] and "options=-c+" not in query:
        query = query.replace("+", "%2B")
    pairs = parse_qsl(query, strict_parsing=True, errors="strict")
    given |= _in_libpq_terms(dict(pairs)) | _hosts(pairs, str(given.get("port", "")))
    _refuse_unknown(given, may_quote="@" not in query and not re.search("password=.*&", query))
    return given


def _in_libpq_terms(query: dict[str, str]) -> dict[str, str]:
    given = {_RENAMED.get(name, name): value for name, value in query.items() if name not in _FOR_OTHER_DRIVERS}
    if ssl := given.pop("ssl", "").lower():
        given.setdefault("sslmode", _SSL_SWITCH.get(ssl, ssl))
    if socket_file := re.fullmatch(r"(.+)/\.s\.PGSQL\.(\d+)", given.get("host", "")):
        given["host"], given["port"] = socket_file.groups()
    return given


def _hosts(pairs: list[tuple[str, str]], port: str) -> dict[str, str]:
    """SQLAlchemy's `host=a:1&host=b:2` as libpq's two lists. Left to libpq, the last host would replace the others."""
    hosts = [_HOST.findall(host.strip())[0] for name, value in pairs if name == "host" for host in value.split(",")]
    port = ",".join(value for name, value in pairs if name == "port") or port
    if len(hosts) < 2 and not any(own for _, own in hosts):
        return {}
    if any(own for _, own in hosts):
        port = ",".join(own or port for _, own in hosts)
    return {"host": ",".join(host.strip("[]") for host, _ in hosts), "port": port}


def _refuse_unknown(given: dict[str, Any], *, may_quote: bool) -> None:
    """Ignoring a misspelt sslmode would connect in the clear. `may_quote` is false if a name may be a password's."""
    known = [option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()]
    for name in given:
        if name not in known:
            named = f"database_url has the unknown parameter {name!r:.40}. {suggestion(name, known)}"
            raise ConfigurationError(named if may_quote else _BAD_URL)
