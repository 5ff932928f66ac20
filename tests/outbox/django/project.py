"""A Django project in the tests' own process. Django is set up once, and each test gives it its DATABASES."""

import sys
from contextlib import contextmanager
from functools import cache
from importlib import import_module

import django
from django.conf import settings
from django.db import connections, models
from sqlalchemy import make_url

import outbox.django
from outbox import settings as outbox_settings

POSTGRESQL = "django.db.backends.postgresql"
ENGINES = {"psycopg": POSTGRESQL, "psycopg2": "postgresql_on_psycopg2"}


@cache
def set_up():
    """Returns what the app does to the outbox's settings, which other tests must not see."""
    _load_backend_on_psycopg2()
    settings.configure(INSTALLED_APPS=["outbox.django"])
    django.setup()
    return {"database_url": outbox_settings.fallbacks.pop("database_url")}


def _load_backend_on_psycopg2():
    """Django chooses its driver as it imports its backend. A second copy lets one process test both."""
    outbox.django.keep_psycopg2()
    copy = {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(POSTGRESQL)}
    sys.modules.update({name.replace(POSTGRESQL, ENGINES["psycopg2"]): module for name, module in copy.items()})
    copy[f"{POSTGRESQL}.operations"].DatabaseOperations.compiler_module = f"{ENGINES['psycopg2']}.compiler"
    import_module(f"{POSTGRESQL}.base")


def entry(url, driver="psycopg", **others):
    url = make_url(url)
    place = {"NAME": url.database, "USER": url.username, "PASSWORD": url.password, "HOST": url.host, "PORT": url.port}
    return {"ENGINE": ENGINES[driver], **place, **others}


@contextmanager
def on(url, driver="psycopg", *, more=None, **others):
    """The aliases "default" and "same" are both that database. `others` are added to the first one's entry."""
    outbox_settings.fallbacks.update(set_up())
    given = {"default": entry(url, driver, **others), "same": entry(url, driver), **(more or {})}
    connections.settings = connections.configure_settings(given)
    try:
        yield
    finally:
        for connection in connections.all():
            connection.close()
            getattr(connection, "close_pool", lambda: None)()
            del connections[connection.alias]
        connections.settings = connections.configure_settings({})
        outbox_settings.fallbacks.clear()


@cache
def effect_model():
    class Effect(models.Model):
        n = models.AutoField(primary_key=True)
        name = models.TextField()

        class Meta:
            app_label, db_table, managed = "tests", "effects", False

    return Effect


def write(name, using="default"):
    effect_model().objects.using(using).create(name=name)


def effects(using="default"):
    return list(effect_model().objects.using(using).order_by("n").values_list("name", flat=True))


def execute(statement, using="default"):
    with connections[using].cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall() if cursor.description else None
