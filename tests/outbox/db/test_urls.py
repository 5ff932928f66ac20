"""The database URLs that applications and hosting providers really have."""

import secrets
import socket
import tempfile
import threading
import traceback
from contextlib import suppress
from urllib.parse import quote

import psycopg
import pytest
from sqlalchemy import URL, make_url

from outbox import ConfigurationError
from outbox.console.sandbox.ports import reserved_port
from outbox.db import database, urls
from outbox.settings import load

PASSWORD = "hush p@ss/w:rd%41?#&+'é"


@pytest.fixture(scope="module")
def parts(services):
    """What fills in the URLs below: a role with an awkward password, and a port of ours on which nobody listens."""
    server, role = make_url(services.database_url), f"app_{secrets.token_hex(4)}"
    with psycopg.connect(services.database_url) as connection, reserved_port() as closed:
        connection.execute(psycopg.sql.SQL(f"CREATE ROLE {role} LOGIN PASSWORD {{}}").format(PASSWORD))
        connection.commit()
        password = quote(PASSWORD, safe="")
        found = {"role": role, "password": password, "host": server.host, "port": server.port, "closed": closed}
        yield found | {"login": f"{role}:{password}", "at": f"{server.host}:{server.port}"}


@pytest.fixture
def socket_folder(parts):
    """A Unix socket that leads to the test's server, which listens only on TCP."""

    def copy(source, target):
        with suppress(OSError), source:
            while data := source.recv(65536):
                target.sendall(data)

    def serve():
        with suppress(OSError):
            client, server = listener.accept()[0], socket.create_connection((parts["host"], parts["port"]))
            threading.Thread(target=copy, args=(client, server), daemon=True).start()
            copy(server, client)

    with tempfile.TemporaryDirectory() as parent, socket.socket(socket.AF_UNIX) as listener:
        folder = tempfile.mkdtemp(prefix="project:region:", dir=parent)  # as Cloud SQL names them
        listener.bind(f"{folder}/.s.PGSQL.{parts['port']}")
        listener.listen()
        threading.Thread(target=serve, daemon=True).start()
        yield folder


def ask(url, query="SELECT current_user"):
    with database.connect(load(database_url=url)) as connection:
        return connection.execute(query).fetchone()[0]


def parameters(url):
    return urls.parameters(load(database_url=url))


@pytest.mark.parametrize(
    "url",
    [
        *[f"postgresql+{name}://{{login}}@{{at}}/postgres" for name in ("psycopg2", "asyncpg", "psycopg_async")],
        "postgres://{login}@{at}/postgres",
        "PostgreSQL://{login}@{at}/postgres?",
        "jdbc:postgresql://{at}/postgres?user={role}&password={password}&prepareThreshold=0",
        ' "postgres://{login}@{at}/postgres"\r\n',
        "' postgres://{login}@{at}/postgres '",
        "\u201cpostgres://{login}@{at}/postgres\u201d",
        "postgresql://{login}@{host}:{closed},{at}/postgres",
        "postgresql://{login}@{host}:{closed}, {at}/postgres",
        "postgresql://{login}@/postgres?host={host}:{closed}, {at}",
        "postgresql://{login}@/postgres?host={host},{host}&port={closed},{port}",
        "postgresql+psycopg://{login}@/postgres?host={host}:{closed}&host={at}",
        "postgresql+psycopg://{login}@/postgres?host={at}&host={host}:{closed}",
        "postgresql+psycopg://{login}@/postgres?host={host}&host={host}:{closed}&port={port}",
        "postgresql+psycopg://{login}@/postgres?host={at}",
        "postgresql+asyncpg://{login}@{at}/postgres?ssl=disable&prepared_statement_cache_size=0&timeout=30",
        "postgres://{login}@{at}/postgres?pgbouncer=true&connection_limit=1&schema=public&sslmode=&",
    ],
)
def test_it_connects(parts, url):
    assert ask(url.format_map(parts)) == parts["role"]


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://{login}@/postgres?host={folder}&port={port}",
        "postgresql://{login}@{quoted}:{port}/postgres",
        "postgresql+pg8000://{login}@/postgres?unix_sock={folder}/.s.PGSQL.{port}",
    ],
)
def test_it_connects_through_a_unix_socket(parts, socket_folder, url):
    url = url.format(folder=socket_folder, quoted=quote(socket_folder, safe=""), **parts)
    with database.connect(load(database_url=url)) as connection:
        assert (connection.info.host, connection.info.user) == (socket_folder, parts["role"])


@pytest.mark.sqlalchemy
@pytest.mark.parametrize("driver", ["postgresql", "postgresql+psycopg2"])
def test_a_url_means_what_it_meant_to_sqlalchemy(parts, driver):
    query = {"host": [f"{parts['host']}:{parts['closed']}", parts["at"]], "options": "-c search_path=a,b -c jit=off"}
    url = URL.create(driver, parts["role"], PASSWORD, database="postgres", query=query)
    assert ask(url, "SHOW search_path") == "a,b"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql+asyncpg://db/shop?ssl=require", {"sslmode": "require"}),
        ("postgresql+asyncpg://db/shop?ssl=True", {"sslmode": "require"}),
        ("postgresql+asyncpg://db/shop?ssl=verify-full", {"sslmode": "verify-full"}),
        ("postgresql://db/shop?sslmode=verify-full&ssl=true", {"sslmode": "verify-full"}),
        ("postgresql://db/shop?password=a+b", {"password": "a+b"}),
        ("postgresql://app:a?b#c@db/shop", {"password": "a?b#c", "host": "db"}),
        ("postgresql://db/shop?user=app@server&options=endpoint=e1", {"user": "app@server", "options": "endpoint=e1"}),
        ("postgresql://[::1]:6432/shop", {"host": "::1", "port": "6432"}),
        ("postgresql:///shop?host=::1", {"host": "::1"}),
        ("postgresql:///shop?host=[::1]:1&host=b&host=::2", {"host": "::1,b,::2", "port": "1,,"}),
        ("'host=db dbname=shop'", {"host": "db", "dbname": "shop"}),
    ],
)
def test_it_is_read_as_its_writer_meant(url, expected):
    assert expected.items() <= parameters(url).items()


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("postgresql://app:hush@db/shop?sslmod=require", "'sslmod'. Did you mean sslmode?"),
        ("postgresql://app:hush@db/shop?ssl=requir", "ssl or sslmode must be one of"),
        ("postgresql://app:hush@db/shop?sslmode", "not a PostgreSQL URL"),
        ("postgresql://app:a@hush@db/shop", "percent-encoded"),
        ("postgresql://app:hush/a@db/shop", "percent-encoded"),
        ("postgresql://app:12/hush@db/shop", "percent-encoded"),
        ("postgresql://app:12/a?hush=b@db/shop", "percent-encoded"),
        ("mysql://app:hush@db/shop", "not a PostgreSQL URL"),
        ("DATABASE_URL=postgres://app:hush@db/shop", "not a PostgreSQL URL"),
        ('"postgres://app:hush@db/shop', "not a PostgreSQL URL"),
        ('""', "not a PostgreSQL URL"),
    ],
)
def test_a_mistake_is_named_without_the_password(url, advice):
    with pytest.raises(ConfigurationError) as refused:
        parameters(url)
    assert advice in str(refused.value)
    assert "hush" not in "".join(traceback.format_exception(refused.value))


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://127.0.0.1:1?user=app@server&password=hush",
        "host=127.0.0.1;password=hush",
        "postgresql://127.0.0.1/shop?password=ab&hush=ef",
    ],
)
def test_a_password_that_spills_out_of_its_place_is_not_repeated(url):
    with pytest.raises(ConfigurationError, match="not a PostgreSQL URL") as caught:
        database.engine(load(database_url=url))
    assert "hush" not in str(caught.value)
