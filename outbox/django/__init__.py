"""The outbox in a Django project. Add "outbox.django" to INSTALLED_APPS.

- `recording` adds events to the transaction of `atomic()`.
- `consumer` has the handlers' decorators. Its `backend` lends each call one of its `connections`, in a `transaction`.
- `migrations` installs the schema, and `management` has `manage.py outbox`, which finds its `database` in DATABASES.
"""

from importlib import import_module
from typing import TYPE_CHECKING

# Every process of the project imports this package, and a web server has no need to load the Kafka client.
_MODULES = dict.fromkeys(("record", "record_many", "cancel", "status"), "recording")
_MODULES |= {"Consumer": "consumer", "keep_psycopg2": "drivers"}

if TYPE_CHECKING:
    from outbox.django.consumer import Consumer
    from outbox.django.drivers import keep_psycopg2
    from outbox.django.recording import cancel, record, record_many, status
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(import_module(f"{__name__}.{_MODULES[name]}"), name))


__all__ = ["Consumer", "cancel", "keep_psycopg2", "record", "record_many", "status"]
