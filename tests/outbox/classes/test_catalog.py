"""`outbox catalog`, and the programs of docs/events.md."""

import enum
import json
import subprocess
import sys
from dataclasses import dataclass, field, make_dataclass
from datetime import datetime
from decimal import Decimal
from importlib import import_module, metadata
from typing import Literal
from unittest.mock import patch

import jsonschema
import msgspec
import pytest
from pydantic import BaseModel, Field, computed_field, create_model
from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, mapped_column
from typer.testing import CliRunner

import outbox
from outbox import ConfigurationError, payload
from outbox.classes import declarations
from outbox.console.catalog.changes import breaking_changes
from outbox.console.catalog.document import document
from outbox.console.cli import app
from outbox.consumers import Consumer, Event
from outbox.schema_registry import Registry
from tests.docs import manual
from tests.outbox.classes.formats import AT, MONEY, avro_record, protobuf_order

REGISTRY = Registry("mock://")


@dataclass
class Line:
    price: Decimal
    parts: "list[Line]" = field(default_factory=list)


class Card(msgspec.Struct, tag=True):
    number: str


class Cash(msgspec.Struct, tag=True):
    note: int


class Customer(BaseModel):
    name: str = Field(serialization_alias="fullName")
    line: Line


class Base(MappedAsDataclass, DeclarativeBase):
    pass


class Row(Base):
    __tablename__ = "catalog_rows"
    id: Mapped[int] = mapped_column(primary_key=True)
    note: Mapped[str | None] = mapped_column(default=None)


def catalog(kind, codec=None, type="placed", consumers=()):
    outbox.event("orders", type=type, codec=codec)(kind)
    return json.loads(json.dumps(document("shop", [declarations.pop(kind)], consumers)))


def order(**fields):
    """A pair is a type and its default."""
    listed = [(name, *(it if isinstance(it, tuple) else (it,))) for name, it in fields.items()]
    return make_dataclass("Order", listed, kw_only=True)


def changes(old, new):
    return [each.removeprefix("orders, placed: ") for each in breaking_changes(old, new)]


def sizes(*names):
    return enum.Enum("Size", {name: name for name in names})


def test_each_schema_accepts_what_its_class_writes_and_no_other():
    line = Line(Decimal(1), [Line(Decimal(2))])
    mixed = order(at=datetime, who=Customer, paid=Card | Cash, pair=tuple[int, str] | None, discriminator=Line, row=Row)
    values = {"at": AT, "who": Customer(name="a", line=line), "paid": Cash(5), "pair": (1, "a"), "row": Row(1)}
    for instance in (mixed(**values, discriminator=line), line, values["who"], Row(1)):
        whole = catalog(type(instance))
        schema = whole | {"$ref": "#/channels/orders/messages/placed/payload"}
        jsonschema.Draft7Validator.check_schema(whole["channels"]["orders"]["messages"]["placed"]["payload"])
        written = payload.encode(instance)[0].decode()
        jsonschema.Draft7Validator(schema).validate(json.loads(written))
        wrong = written.replace('"2"', "[]").replace('"id":1', '"id":"1"')
        assert not jsonschema.Draft7Validator(schema).is_valid(json.loads(wrong))
        assert changes(whole, catalog(type(instance))) == []


def test_it_says_who_handles_what():
    billing, audit = Consumer("billing"), Consumer("audit")
    billing.external("orders", type="pla*")(lambda event: None)
    audit.batch("orders")(lambda events, session: None)

    @billing.handler("partner", type="stock/low")
    def restock(event: Event[Card], session): ...

    whole = catalog(order(id=int), consumers=[billing, audit])
    assert {name: [it["$ref"] for it in each.get("messages", ())] for name, each in whole["operations"].items()} == {
        "audit.orders.all": [],
        "billing.orders.pla_": ["#/channels/orders/messages/placed"],
        "billing.partner.stock_low": ["#/channels/partner/messages/stock_low"],
    }
    assert whole["operations"]["billing.partner.stock_low"]["x-handler"] == f"{__name__}.{restock.__qualname__}"
    assert "number" in whole["channels"]["partner"]["messages"]["stock_low"]["payload"]["properties"]
    assert changes(whole, catalog(order(id=int))) == []


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ({"a": int, "b": (int, 0)}, {"a": int}, "field b was removed."),
        ({"a": int}, {"a": str}, "field a changed from integer to string."),
        ({"a": int}, {"a": int | None}, "field a changed from integer to integer or null."),
        ({"a": str}, {"a": Decimal}, "field a changed from string to string (decimal)."),
        ({"a": int}, {"a": int, "b": int}, "field b was added, and is required."),
        ({"a": (int, 0)}, {"a": int}, "field a became required."),
        ({"a": sizes("S", "L")}, {"a": sizes("S")}, "field a lost the value 'L'."),
        ({"a": str}, {"a": Literal["x"]}, "field a changed from any string to a list of values."),
        ({"a": dict[str, int]}, {"a": dict[str, str]}, "field a[] changed from integer to string."),
        ({"a": tuple[int, int] | None}, {"a": tuple[int, str] | None}, "field a[1] changed from integer to string."),
        ({"a": list[Line] | None}, {"a": list[order(price=Decimal)] | None}, "field a[].parts was removed."),
        (
            {"a": Card | Cash},
            {"a": msgspec.defstruct("Cash", [("note", str)], tag=True) | Card},
            "field a.note changed from integer to string.",
        ),
        ({"a": int}, {"b": (int, 0), "a": int}, None),
        ({"a": int}, {"a": (int, 0)}, None),
        ({"a": sizes("S")}, {"a": sizes("S", "L")}, None),
        ({"a": Card | Cash}, {"a": Cash | Card}, None),
        ({"a": order(id=int)}, {"a": create_model("Renamed", id=(int, ...))}, None),
    ],
)
def test_a_change_to_a_field_is_named_if_it_breaks_a_reader(old, new, found):
    assert changes(catalog(order(**old)), catalog(order(**new))) == ([found] if found else [])


def test_a_computed_field_may_be_added_and_a_type_or_codec_may_not_change():
    class Order(BaseModel):
        id: int

        @computed_field
        def double(self) -> int: ...

    old = catalog(order(id=int))
    assert changes(old, catalog(Order)) == []
    assert changes(old, catalog(Order, type="other")) == ["the type was removed."]
    assert changes(old, catalog(Order, REGISTRY.json_schema())) == ["the codec changed from JSON to JsonSchemaCodec."]


def test_the_registrys_schemas_are_compared_too():
    def avro(**fields):
        return catalog(order(), REGISTRY.avro(avro_record(next=["null", "Order"], **fields)))

    assert changes(avro(a=MONEY, b="int"), avro(a=MONEY | {"scale": 3}, c="int", d=("int", 0))) == [
        "field a changed from bytes (decimal, 10, 2) to bytes (decimal, 10, 3).",
        "field b was removed.",
        "field c was added, and is required.",
    ]
    first, same, renumbered = (catalog(protobuf_order(number), REGISTRY.protobuf()) for number in (1, 1, 2))
    assert changes(first, same) == []
    assert changes(first, renumbered) == ["field order_id's number changed from 1 to 2."]


def test_two_classes_for_one_type_are_refused():
    kinds = [outbox.event("orders", type="placed")(order(id=int)) for _ in range(2)]
    with pytest.raises(ConfigurationError, match="both declare type 'placed'"):
        document("shop", map(declarations.get, kinds), [])


@pytest.fixture
def store(tmp_path, monkeypatch):
    manual.save(tmp_path, "events.md")
    (tmp_path / "store/__init__.py").write_text("print('not part of the document')")
    monkeypatch.setenv("SCHEMA_REGISTRY_URL", "mock://")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    with patch.dict(declarations, clear=True):  # the command lists every class of the process, other tests' included
        yield tmp_path
    for name in [name for name in sys.modules if name.partition(".")[0] == "store"]:
        del sys.modules[name]


def test_the_pages_programs_run(store, session, events, capsys):
    billing, payments, packed = (import_module(f"store.{name}") for name in ("billing", "payments", "packed"))
    payments.on_startup()
    billing.place(session, billing.OrderPlaced(1, Decimal("4.20")))
    for instance in (payments.PaymentTaken(1, Decimal(4)), packed.Reading("roof", 0.1)):
        outbox.record(session, instance)
        events.assert_recorded(instance)
    events.deliver(billing.billing)
    assert "4.20" in capsys.readouterr().out


def test_the_command_prints_the_document_and_exits_1_when_it_is_broken(store):
    def run(*arguments):
        command = [sys.executable, "-B", "-m", "outbox", "catalog", "store.billing", "store.payments", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    (store / "asyncapi.json").write_text(printed := run().stdout)
    whole = json.loads(printed)
    assert list(whole["operations"]) == ["billing.orders.order.placed"]
    assert whole["channels"]["orders"]["messages"]["order.placed"]["description"] == "A customer has checked out."
    source = store / "store/events.py"
    source.write_text(source.read_text().replace("total: Decimal", "total: float"))
    ended = run("--against", "asyncapi.json")
    assert ended.returncode == 1
    assert ended.stdout == "orders, order.placed: field total changed from string (decimal) to number.\n"


def test_the_commands_other_outcomes(store):
    def run(*arguments):
        return CliRunner().invoke(app, arguments)

    (store / "same.json").write_text(run("catalog", "store.packed").stdout)
    assert run("catalog", "store.packed", "--against", "same.json").exit_code == 0
    (store / "other.json").write_text("[]")
    for arguments, error in [
        (["store/packed.py"], "not a module's name"),
        (["store.missing"], "no module store.missing"),
        (["store.packed", "--against", "missing.json"], "Cannot read"),
        (["store.packed", "--against", "other.json"], "not what `outbox catalog` prints"),
    ]:
        assert error in str(run("catalog", *arguments).exception)
    assert run("--version").stdout == f"outbox {metadata.version('sqlalchemy-outbox-relay')}\n"
