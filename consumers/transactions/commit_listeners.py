"""Keep the application's `after_commit` listeners waiting until the handler's transaction has really committed.

Inside a handler, `session.commit()` only ends a savepoint. A listener that queues a task or clears a cache at that
point would act on rows that nobody else can see yet, and that may still be rolled back. So each such commit is noted,
with what a listener would have found then, and is played back after the real COMMIT.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from copy import copy
from typing import Any

from sqlalchemy import exc, inspect
from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import set_committed_value

from outbox.consumers.transactions.internals import AfterCommitTap, Listener

_CONTAINERS: Any = (list, deque, set, dict)


class CommitListeners:
    def __init__(self) -> None:
        self._waiting: list[_Commit] = []
        self._infos_before: dict[Session, Info] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def watch(self, session: Session, is_joined: Callable[[], bool]) -> Callable[[], None]:
        """`is_joined` says whether what the session commits is in the handler's transaction. Returns how to stop."""

        def on_commit(listeners: list[Listener]) -> None:
            if not listeners:
                return
            if not is_joined():
                for listener in listeners:
                    listener(session)
            # SQLAlchemy also calls them after `begin_nested()`, whose work the session may yet roll back.
            elif not session.in_nested_transaction():
                self._waiting.append(_Commit(session, listeners))

        return AfterCommitTap(session, on_commit).remove_tap

    def reset_on_failure(self, session: Session, info: "Info") -> None:
        """Have `discard` put the session's `info` back as it was."""
        self._infos_before.setdefault(session, info)

    def discard(self) -> None:
        """A scoped session lives on, and its next commit must not announce what this attempt left in its `info`."""
        for session, info in self._infos_before.items():
            info.put_back(session, info.contents)
        self._waiting.clear()

    def run(self) -> list[BaseException]:
        errors: list[BaseException] = []
        previous: dict[Session, Info] = {}
        waiting, self._waiting = self._waiting, []
        for commit in waiting:
            try:
                errors += commit.play(previous.get(commit.session))
            except Exception as error:  # the event is processed, so nothing here may fail its attempt
                errors.append(error)
            previous[commit.session] = commit.info
        return errors


class _Commit:
    """A session, as its listeners would have seen it. Right after them, it expires its objects and goes on working."""

    def __init__(self, session: Session, listeners: list[Listener]) -> None:
        self.session, self.info, self._listeners = session, Info(session), listeners
        self._transaction, self._context = session.get_transaction(), copy_context()
        self._objects = [(each, values) for each in session.identity_map.values() if (values := _loaded(each))]

    def play(self, previous: "Info | None") -> list[BaseException]:
        session, errors = self.session, []
        contents = self.info.contents
        self.info.put_back(session, _merged(previous.contents, session.info, contents) if previous else contents)
        for instance, values in self._objects:
            for name, value in values.items():
                set_committed_value(instance, name, value)
        with suppress(exc.InvalidRequestError):  # a session can be closed for good, and an object deleted since
            session.add_all(instance for instance, _ in self._objects if inspect(instance).detached)
        vars(session)["get_transaction"] = lambda: self._transaction  # listeners may file their work under it
        try:
            for listener in self._listeners:
                try:
                    self._context.run(listener, session)
                except BaseException as error:  # as in a handler, sys.exit() must not end the consumer's thread
                    errors.append(error)
        finally:
            del vars(session)["get_transaction"]
            session.close()
        return errors


def _loaded(instance: object) -> dict[str, Any]:
    state: Any = inspect(instance)
    mapper, values = state.mapper, state.dict
    columns = {name: values[name] for name in mapper.column_attrs.keys() if name in values}  # noqa: SIM118
    return columns | {
        each.key: list(_members(values[each.key])) if each.uselist else values[each.key]
        for each in mapper.relationships
        if each.key in values and each.lazy not in ("dynamic", "write_only")
    }


def _members(collection: Any) -> Any:
    return collection.values() if isinstance(collection, dict) else collection


class Info:
    """`session.info` at one moment. Listeners usually find their work there, in a list or a set that they empty."""

    def __init__(self, session: Session) -> None:
        self._originals = dict(session.info)
        self.contents = {key: _copied(value) for key, value in self._originals.items()}

    def put_back(self, session: Session, contents: dict[Any, Any]) -> None:
        """A container that has not changed is the original, and not our copy, since other code may share it."""
        values = {
            key: self._originals[key] if _is_same(self._originals.get(key, self), value) else _copied(value)
            for key, value in contents.items()
        }
        session.info.clear()
        session.info.update(values)


def _copied(value: Any) -> Any:
    if not isinstance(value, _CONTAINERS):
        return value
    result = copy(value)
    if isinstance(result, dict):
        for key in value:
            result[key] = _copied(value[key])
    return result


def _is_same(one: Any, other: Any) -> bool:
    """By identity, because the application's objects may define == to mean anything."""
    if type(one) is not type(other) or not isinstance(one, _CONTAINERS):
        return one is other
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    return bool(one == other) if isinstance(one, set) else list(map(id, one)) == list(map(id, other))


def _merged(before: Any, left: Any, now: Any) -> Any:
    """What the listeners `left` of the contents at the commit `before`, plus what the session has added by `now`.

    The session went on from `before` without its listeners having run, so `now` still has the work that they took.
    """
    if type(before) is not type(now) or not isinstance(now, _CONTAINERS):
        return now
    result = copy(now)
    result.clear()
    if isinstance(result, set):
        result.update(left or (), now - before)
    elif isinstance(result, dict):
        result.update(left or {})
        for key, value in now.items():
            if key not in before or not _is_same(before[key], value):
                result[key] = _merged(before.get(key), result.get(key), value)
    elif list(map(id, now))[: len(before)] == list(map(id, before)):
        result.extend([*(left or ()), *list(now)[len(before) :]])
    else:
        return now
    return result
