"""A handler's annotations may name what is imported only for type checkers, except that of its event."""

import sys
from types import ModuleType, SimpleNamespace

import pytest

from outbox import ConfigurationError
from outbox.consumers import handlers

# Python 3.14 evaluates annotations only when they are asked for, so there a module needs no __future__ import.
STYLES = {
    "postponed": "from __future__ import annotations",
    "lazy": pytest.param("", marks=pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")),
}
APP = """
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING
from outbox.consumers import Event

if TYPE_CHECKING:
    from sqlalchemy import orm
    from sqlalchemy.orm import Session
    from shop import Receipt, Refund

@dataclass
class Order:
    id: int

def function(event: Event[Order], session: Session) -> Receipt | None: ...
def with_more(tenant: Receipt, event: Event[Order], session: orm.Session, *, retries: list[Receipt] = ()): ...
def batch(events: list[Event[Order]], session: Session): ...
async def external(event: Event[Order]) -> Receipt: ...
def unknown_payload(event: Event[Refund], session: Session): ...

@functools.wraps(function)
def decorated(*arguments: Receipt): ...

class Service:
    def __call__(self, event: Event[Order], session: Session): ...
    def method(self, event: Event[Order], session: Session): ...
    def _more(self, tenant: Receipt, event: Event[Order], session: Session): ...
    partial_method = functools.partialmethod(_more, "a")
    @classmethod
    def class_method(cls, event: Event[Order], session: Session): ...
    @staticmethod
    def static_method(event: Event[Order], session: Session): ...

partial = functools.partial(with_more, "a")
partial_instance = functools.partial(Service())
cached = functools.cache(function)
instance = Service()
method, partial_method = instance.method, instance.partial_method
class_method, static_method = Service.class_method, Service.static_method
"""
CALLABLES = [
    *("function", "decorated", "cached", "partial", "instance", "partial_instance"),
    *("method", "partial_method", "class_method", "static_method", "batch", "external"),
]


@pytest.fixture(params=STYLES.values(), ids=STYLES)
def app(request, monkeypatch):
    module = ModuleType("annotated_app")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(request.param + APP, vars(module))
    return module


@pytest.mark.parametrize("name", CALLABLES)
def test_every_kind_of_callable_registers_and_gets_its_payloads_type(app, name):
    kind = name if name in ("batch", "external") else "handler"
    handler = handlers.build(kind, getattr(app, name), "orders", 1, {})
    assert handler.decode(SimpleNamespace(fault=None, json=lambda: b'{"id": 7}')) == app.Order(7)


def test_a_payloads_class_that_is_not_imported_is_named(app):
    with pytest.raises(ConfigurationError, match=r"Refund.*import it"):
        handlers.build("handler", app.unknown_payload, "orders", 1, {})
