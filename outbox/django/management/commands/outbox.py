"""`manage.py outbox COMMAND`: the `outbox` command, with Django set up and the database from DATABASES."""

import argparse
from functools import partial
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import DEFAULT_DB_ALIAS

from outbox import settings
from outbox.django import database


class Command(BaseCommand):
    help = "Run an outbox command, such as relay, consume or status. With no command, list them."
    requires_system_checks = ()  # an operator needs these commands even while a check fails

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--database", default=DEFAULT_DB_ALIAS, help='The entry of DATABASES, or "default".')
        parser.add_argument("args", metavar="COMMAND", nargs=argparse.REMAINDER, help="The command and its arguments.")

    def handle(self, *arguments: str, **options: Any) -> None:
        from outbox.console import cli

        if arguments[:1] == ("demo",):  # given the project's database, it would make its tables and events there
            raise CommandError("The demo starts servers of its own, and needs no project. Run `outbox demo`.")
        with settings.keeping(database_url=partial(database.url, options["database"])):
            try:
                cli.main(list(arguments), "manage.py outbox")
            except SystemExit as ended:  # even on success, which must not end the caller of call_command()
                if ended.code:
                    raise
