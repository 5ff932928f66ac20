"""The transactions of a handler's sessions, as savepoints in the one transaction that they share.

Sessions take turns in any order, but savepoints are a stack: a rollback to one undoes everything since, whoever did it.
So a session's savepoint is set on the server only just before its statements, and while the session has not written,
it is released whenever another session takes a turn. A rollback then reaches another session's work only if both have
written, one after the other. Such a rollback is not sent, and fails the attempt.
"""

from dataclasses import dataclass, field
from itertools import count
from typing import Any
from uuid import uuid4

from outbox.consumers.transactions.commands import FIRST_SAVEPOINT, Commands
from outbox.consumers.transactions.guard import TransactionGuard
from outbox.consumers.transactions.local_settings import LocalSettings
from outbox.consumers.transactions.sql_text import Effect, calls_volatile, effect_of, is_plain_write

_ENTANGLED = (
    "A session was rolled back or closed with uncommitted writes, after another session of the same handler had "
    "written or locked. They share one transaction, so that would undo the work of both. Commit the first session's "
    "writes before the second begins, or let the error be raised. A call to a VOLATILE function counts as a write."
)
_SWAP_TOKEN = """
SELECT coalesce(current_setting('outbox.last_commit', true), '') || ' '
    || set_config('outbox.last_commit', '{}', true)"""


@dataclass(eq=False)
class Savepoint:
    owner: object  # a session's connection
    is_open: bool = True  # until its session commits it or rolls it back
    name: str | None = None  # while it is set on the server
    first_turn: int = 0  # the turns from this index on are what a rollback to it would undo
    is_entangled: bool = False  # a write was sent that may be this owner's or another's


@dataclass(eq=False)
class _Turn:
    """Consecutive statements of one owner. They are read only if a second owner appears, which is rare."""

    owner: object
    within: Savepoint | None  # the owner's outermost
    unread: set[str] = field(default_factory=set)
    effect: Effect = Effect.NONE


class Savepoints:
    def __init__(self, commands: Commands, guard: TransactionGuard) -> None:
        self._commands, self._guard = commands, guard
        self._open: list[Savepoint] = []
        self._on_server = [Savepoint(None, is_open=False, name=FIRST_SAVEPOINT)]
        self._turns: list[_Turn] = []
        self._ready_for: object = None  # the owner whose turn it is, while its savepoints are all set
        self._numbers = count(1)
        self._token: str | None = None
        self._handlers_own: object = None
        self._settings: LocalSettings | None = None
        self._with_driver: list[object] = []  # the owners that have handed out the driver's connection, oldest first
        self.executing: object = None  # the owner on which SQLAlchemy is running a statement

    def add_owner(self, owner: object) -> None:
        """The first is the handler's own session."""
        if self._handlers_own is None:
            self._handlers_own = owner
        elif self._settings is None:
            self._settings = LocalSettings(self._commands)
            self._settings.owner = self._handlers_own

    def open(self, owner: object) -> Savepoint:
        self._open.append(Savepoint(owner))
        self._ready_for = None
        return self._open[-1]

    def prepare(self, owner: object) -> None:
        """Call it before any statement of the owner's. In an aborted transaction, that statement will fail anyway."""
        if self._ready_for is owner or not self._commands.is_sound:
            return
        if self._turns and self._turns[-1].owner is not owner:
            self._effect(self._turns[-1])  # now, since it may need a query, and later the transaction may be aborted
        if self._settings:
            self._settings.switch_to(owner)
        own = [each for each in self._open if each.owner is owner]
        if own and not self._turns and self._on_server and self._on_server[-1].owner is None:
            own[0].name, self._on_server = FIRST_SAVEPOINT, [own[0]]  # it was set in the claim's round trip
        commands = self._release_spare(owner)
        for savepoint in own:
            if savepoint.name is None:
                savepoint.name, savepoint.first_turn = f"outbox_savepoint_{next(self._numbers)}", len(self._turns)
                self._on_server.append(savepoint)
                commands.append(f"SAVEPOINT {savepoint.name}")
        if commands:
            self._commands.send(*commands)
        self._turns.append(_Turn(owner, own[0] if own else None))
        self._ready_for = owner

    def lend_driver(self, owner: object) -> None:
        if self.executing is None:  # otherwise it is SQLAlchemy that asks, or one of its listeners
            self.prepare(owner)
            self._with_driver = [each for each in self._with_driver if each is not owner and self._has_open(each)]
            self._with_driver.append(owner)

    def note(self, cursor: Any, sql: str) -> None:
        """The guard's observer, so it sees the statements of raw cursors as well as SQLAlchemy's."""
        owner = getattr(cursor, "outbox_owner", None) or self.executing or self._likely_owner(sql)
        self.prepare(owner)
        if self._settings and self._ready_for is owner:
            self._settings.note(sql)
        if self._ready_for is owner and (turn := self._turns[-1]).effect is not Effect.WRITE:
            if is_plain_write(sql):
                turn.effect = Effect.WRITE
            else:
                turn.unread.add(sql)

    def commit(self, savepoint: Savepoint) -> None:
        """The RELEASE is sent with the next statement. If there is none, the real COMMIT does as well."""
        if not self._commands.is_sound:
            self._commands.send("SELECT 1")  # for the server's own error
        self._close(savepoint)
        owner = savepoint.owner
        if self._open and not self._has_open(owner) and self.has_written(savepoint):  # noqa: SIM102
            # Above another's savepoint, the token would be lost when that session rolls back its own writes.
            if self._on_server[-1].owner is owner:
                self._swap_token()

    def roll_back(self, savepoint: Savepoint) -> None:
        """A conflict raises nothing here, where it would replace the exception that the session is unwinding for."""
        self._close(savepoint)
        undone = self._turns[savepoint.first_turn :] if savepoint.name else []
        if savepoint.is_entangled or any(self._must_stay(turn) for turn in undone if turn.owner is not savepoint.owner):
            self._guard.shut(_ENTANGLED)
        elif savepoint.name:
            self._commands.send(f"ROLLBACK TO {savepoint.name}")
            del self._turns[savepoint.first_turn :]
            if self._settings:  # the server is back at the values that this owner had
                self._settings.owner = savepoint.owner
            while self._on_server[-1] is not savepoint:
                self._on_server.pop().name = None

    def has_written(self, savepoint: Savepoint) -> bool:
        """Savepoints in the owner's own SQL count too, because to release ours would destroy them."""
        turns = (self._turns[index] for index in range(savepoint.first_turn, len(self._turns)))
        return savepoint.name is not None and any(
            turn.owner is savepoint.owner and self._effect(turn) >= Effect.CONTROL for turn in turns
        )

    def finish(self) -> None:
        """Call it when the handler has returned. Raises if a session's committed writes have been undone."""
        if self._token:
            self._swap_token()
        if self._settings:  # for deferred triggers, which run at COMMIT
            self._settings.switch_to(self._handlers_own)
        # The owners refer to us in turn, and such cycles would be left to the garbage collector after every event.
        self._on_server, self._turns, self._with_driver, self._ready_for = [], [], [], None
        self._handlers_own = self._settings = None

    def _swap_token(self) -> None:
        """Raw SQL, or psycopg's `transaction()` block, can roll back to a savepoint that we know nothing of.

        So when one session commits writes while another is open, it leaves a token in a transaction-local setting.
        Any rollback that undoes the writes takes the token with it.
        """
        found, token = self._commands.value(_SWAP_TOKEN.format(uuid4().hex)).split(" ")
        if self._token not in (None, found):
            self._guard.refuse(_ENTANGLED)
        self._token = token

    def _release_spare(self, owner: object) -> list[str]:
        lowest = None
        while self._on_server:
            top = self._on_server[-1]
            if top.is_open and (top.owner is owner or self.has_written(top)):
                break
            lowest, self._on_server.pop().name = top.name, None
        return [f"RELEASE {lowest}"] if lowest else []

    def _close(self, savepoint: Savepoint) -> None:
        """The owner's savepoints that are nested in it end with it."""
        while savepoint.is_open:
            index = -1
            while self._open[index].owner is not savepoint.owner:
                index -= 1
            self._open.pop(index).is_open = False
        self._ready_for = None

    def _has_open(self, owner: object) -> bool:
        return any(each.owner is owner for each in self._open)

    def _must_stay(self, turn: _Turn) -> bool:
        """A session's locks and settings matter only until its transaction ends."""
        effect = self._effect(turn)
        return effect >= Effect.CONTROL or (effect is Effect.STATE and (turn.within is None or turn.within.is_open))

    def _effect(self, turn: _Turn) -> Effect:
        while turn.unread and turn.effect is not Effect.WRITE:
            sql = turn.unread.pop()
            turn.effect = max(turn.effect, effect_of(sql))
            if turn.effect is not Effect.WRITE and calls_volatile(sql, self._ask):
                turn.effect = Effect.WRITE
        return turn.effect

    def _ask(self, query: str) -> Any:
        """An aborted transaction cannot say whether a function is volatile, and yes is the safe answer."""
        return self._commands.value(query) if self._commands.is_sound else True

    def _likely_owner(self, sql: str) -> object:
        """A cursor that was made on the driver's own connection does not say whose it is."""
        candidates = [each for each in self._with_driver if self._has_open(each)]
        if len(candidates) > 1 and effect_of(sql) is not Effect.NONE:
            for savepoint in self._open:
                savepoint.is_entangled |= savepoint.owner in candidates
        return candidates[-1] if candidates else self
