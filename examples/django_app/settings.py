"""For development only. The database is the one that `outbox sandbox` prints."""

import os
from urllib.parse import urlsplit

_database = urlsplit(os.environ["OUTBOX_DATABASE_URL"])

DEBUG = True
SECRET_KEY = "not a secret"
ROOT_URLCONF = "shop.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"
INSTALLED_APPS = ["outbox.django", "shop"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _database.path.lstrip("/"),
        "USER": _database.username,
        "PASSWORD": _database.password,
        "HOST": _database.hostname,
        "PORT": _database.port,
    }
}
