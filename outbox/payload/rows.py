"""ORM rows as payloads: SQLModel's table models, and SQLAlchemy's mapped dataclasses."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from outbox.errors import InvalidEventError
from outbox.payload.fields import Field, is_model

# SQLAlchemy is imported inside functions, because the relay loads this module and has no other need of it.


def is_row(kind: type) -> bool:
    return hasattr(kind, "__mapper__")


def is_mapped_dataclass(kind: type) -> bool:
    return is_row(kind) and hasattr(kind, "__dataclass_fields__") and not is_model(kind)


def load(row: object, fields: tuple[Field, ...]) -> None:
    """Read each expired or deferred attribute. Pydantic writes only those that are loaded, and omits the others."""
    from sqlalchemy import exc, inspect
    from sqlalchemy.orm.exc import DetachedInstanceError

    state: Any = inspect(row)
    unloaded = state.unloaded
    for field in fields:
        if field.name not in unloaded:
            continue
        if state.key is None or state.async_session is None or _may_wait():
            with suppress(DetachedInstanceError, exc.InvalidRequestError):  # no session, a deleted row, or raiseload
                getattr(row, field.name)
                continue
        raise InvalidEventError(
            f"{type(row).__name__}.{field.name} is expired or deferred, and cannot be loaded here. Load it first, "
            f"as with session.refresh(row, [{field.name!r}]), or record the row before its session commits or closes."
        )


def _may_wait() -> bool:
    """An async session can load an attribute only in one of SQLAlchemy's greenlets, as in a flush hook."""
    from greenlet import getcurrent  # type: ignore[import-untyped]

    return getcurrent().parent is not None


def build(kind: Callable[..., Any], fields: tuple[Field, ...], values: dict[str, Any]) -> object:
    """A mapped dataclass's row with exactly these values, whatever its constructor and validators make of them."""
    from sqlalchemy.orm.attributes import set_committed_value

    try:
        row = kind(**{field.name: values[field.name] for field in fields if field.init and field.name in values})
    except TypeError as error:  # a required field is missing
        raise ValueError(error) from None
    mapped = row.__mapper__.attrs
    for name, value in values.items():
        if getattr(row, name, None) != value:
            (set_committed_value if name in mapped else setattr)(row, name, value)
    return row
