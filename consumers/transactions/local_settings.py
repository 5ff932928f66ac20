"""Keep one session's `SET LOCAL` from the other sessions in a handler's transaction.

Outside a handler, such a setting ends with the session's transaction. Here all sessions share one transaction, so the
tenant, role or search_path that one chose would apply to the others' statements. So whenever the turn passes to another
session, the values of the one are noted and those of the other are put back.
"""

import json
import re

from outbox.consumers.transactions.commands import Commands

# PostgreSQL cannot list custom settings such as app.tenant, so names have to be found in the SQL that sets them.
_NAME = re.compile(
    r"""\bSET\s+LOCAL\s+(ROLE\b|[\w."]+(?=\s*=|\s+TO\b)) | \bset_config\s*\(\s*'([\w.]+)'""",
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)

Values = dict[str, str | None]


class LocalSettings:
    """It is made when a second session joins. What the handler's session had set by then applies to all."""

    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self._initial: Values = {}
        self._of: dict[object, Values] = {}
        self.owner: object = None  # whose values the server has now

    def note(self, sql: str) -> None:
        """Call it before the statement runs."""
        names = {(one or other).replace('"', "").lower() for one, other in _NAME.findall(sql)}
        # PostgreSQL does not let transaction_read_only and its like be set back.
        if new := {name for name in names.difference(self._initial) if not name.startswith("transaction_")}:
            self._initial |= self._read(new)

    def switch_to(self, owner: object) -> None:
        if self._initial and owner is not self.owner:
            now = self._of[self.owner] = self._read(set(self._initial))
            wanted = self._initial | self._of.get(owner, {})
            if changes := [_setting(name, value) for name, value in wanted.items() if value != now[name]]:
                self._commands.send(*changes)
        self.owner = owner

    def _read(self, names: set[str]) -> Values:
        query = f"""SELECT json_object_agg(name, current_setting(name, true))::text
            FROM unnest('{{{",".join(names)}}}'::text[]) AS name"""
        values: Values = json.loads(self._commands.value(query))
        return values


def _setting(name: str, value: str | None) -> str:
    """The value is the application's text. In hex it needs no quoting, which differs from driver to driver."""
    literal = "NULL" if value is None else f"convert_from(decode('{value.encode().hex()}', 'hex'), 'UTF8')"
    return f"SELECT set_config('{name}', {literal}, true)"
