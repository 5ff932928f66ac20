"""What is recorded is what a handler reads with the same class, or it is refused by the field's name."""

import json
from collections import ChainMap
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from types import MappingProxyType
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from markupsafe import Markup
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasGenerator,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    PlainSerializer,
    RootModel,
    SecretStr,
    computed_field,
    create_model,
    model_validator,
)
from pydantic.alias_generators import to_camel
from sqlalchemy import quoted_name
from typing_extensions import TypedDict

from outbox import InvalidEventError, payload
from outbox.payload import round_trip

PARIS = ZoneInfo("Europe/Paris")
T = TypeVar("T")


def read_back(data, declared=None):
    return payload.reader(declared or type(data))(payload.encode(data)[0])


def model(annotation, value, info=..., **config):
    """An instance of a model with one field, `value`. It is not validated, so that it holds exactly this."""
    return create_model("Model", __config__=ConfigDict(**config), value=(annotation, info)).model_construct(value=value)


def plain(annotation, value):
    return dataclass(type("Plain", (), {"__annotations__": {"value": annotation}}))(value)


def struct(annotation, value, **options):
    return msgspec.defstruct("Struct", [("value", annotation)], **options)(value)


class Discount(BaseModel):
    percent: int = Field(0, serialization_alias="pct")


class Name(BaseModel):
    first: str = Field("", validation_alias=AliasPath("names", 0))
    last: str = Field("", validation_alias=AliasPath("names", 1))
    city: str = Field("", validation_alias=AliasPath("city", "name"))


class Card(BaseModel):
    kind: Literal["card"] = "card"
    number: int = Field(0, serialization_alias="ref")


class Transfer(BaseModel):
    kind: Literal["transfer"] = "transfer"
    account: int = Field(0, serialization_alias="ref")


class Swapped(BaseModel):
    a: int = Field(0, serialization_alias="b")
    b: int = Field(0, serialization_alias="a")


class Translating(BaseModel):
    percent: int = Field(0, serialization_alias="pct")

    @model_validator(mode="before")
    @classmethod
    def own_way(cls, given):
        return {"percent": given["pct"]}


class Doubled(BaseModel, extra="forbid"):
    value: int

    @computed_field
    def double(self) -> int:
        return self.value * 2


class Animal(BaseModel):
    name: str


class Dog(Animal):
    breed: str = "mixed"


class Cat(BaseModel):
    name: str


class Box(BaseModel, Generic[T]):
    item: T


class Tree(BaseModel):
    children: list["Tree"] = []
    size: int = Field(0, serialization_alias="n")


class Open(BaseModel, extra="allow"):
    pass


@dataclass
class Line:
    sku: str


@dataclass
class GiftLine(Line):
    note: str


@dataclass(frozen=True)
class Stamped:
    total: int
    id: UUID = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "id", uuid4())


@dataclass
class Cents:
    total: int = field(compare=False)

    def __post_init__(self):
        self.total *= 100


@pydantic.dataclasses.dataclass
class Checked:
    total: Annotated[int, AfterValidator(lambda total: total + 1)] = Field(0, alias="Total")


@attrs.define
class Converted:
    total: int = attrs.field(converter=lambda total: total * 100)


@attrs.define
class Private:
    _total: int = 0


class Compact(msgspec.Struct, rename="camel", omit_defaults=True):
    unit_price: int = 5
    tags: list[str] = []


class Point(NamedTuple):
    x: Decimal


class Address(TypedDict):
    city: str


class Colour(Enum):
    RED = "red"


class Float64(float):
    def __repr__(self):
        return "np.float64(...)"


class Count(int):
    pass


EXACT = [
    (int, 10**40),
    (float, 0.1 + 0.2),
    (Decimal, Decimal("1.100000000000000000000000000000000001")),
    (bytes, b"abcd"),
    (datetime, datetime(2030, 1, 2, 3, 4, 5, 6)),  # noqa: DTZ001
    (datetime, datetime(2030, 1, 2, tzinfo=PARIS)),
    (time, time(1, 2, tzinfo=UTC)),
    (timedelta, timedelta(days=-400, microseconds=1)),
    (dict[int, date], {1: date(2030, 1, 2)}),
    (dict[UUID, Colour], {UUID(int=1): Colour.RED}),
    (set[int] | None, {1, 2}),
    (tuple[int, ...], (1, 2)),
    (int | str, "1"),
    (Point, Point(Decimal(1))),
    (Address, {"city": "Oslo"}),
    (list[Discount], [Discount(percent=90)]),
    (dict[str, Discount | None], {"a": Discount(percent=90), "b": None}),
]
SURVIVORS = {
    **{f"{make.__name__} of {kind}": make(kind, value) for make in (model, plain, struct) for kind, value in EXACT},
    "serialization_alias": Discount(percent=90),
    "validation_alias": model(int, 90, Field(0, validation_alias="v")),
    "a required field": model(int, 90, Field(serialization_alias="v"), extra="forbid"),
    "two aliases": model(int, 90, Field(0, validation_alias="in", serialization_alias="out")),
    "AliasChoices": model(int, 90, Field(0, validation_alias=AliasChoices(AliasPath("a", -1), "b"))),
    "AliasPath": Name.model_construct(first="Ada", last="King", city="London"),
    "alias_generator": model(int, 90, 0, alias_generator=to_camel),
    "one-way generator": model(int, 90, 0, alias_generator=AliasGenerator(serialization_alias=str.upper)),
    "by name only": model(int, 90, Field(0, alias="v"), validate_by_alias=False, validate_by_name=True),
    "digits beside an alias": model(Decimal, Decimal("0.1" + "0" * 30 + "1"), Field(0, serialization_alias="v")),
    "tagged union": model(list[Annotated[Card | Transfer, Field(discriminator="kind")]], [Transfer(account=7)]),
    "tuple": model(tuple[Card, Discount], (Card(number=7), Discount(percent=90))),
    "root": RootModel[list[Discount]]([Discount(percent=90)]),
    "generic": Box[Discount](item=Discount(percent=90)),
    "recursive": Tree(children=[Tree(size=2)], size=1),
    "own translation": Translating(pct=90),
    "computed, with extras forbidden": Doubled(value=1),
    "extras": Open(more=[1]),
    "revealed secret": model(Annotated[SecretStr, PlainSerializer(SecretStr.get_secret_value)], SecretStr("hush")),
    "idempotent validator": model(Annotated[str, AfterValidator(str.lower)], "a"),
    "base64 both ways": model(bytes, b"\xff", ser_json_bytes="base64", val_json_bytes="base64"),
    "url": model(HttpUrl, HttpUrl("https://example.com")),
    "init=False": Stamped(1),
    "nested init=False": struct(list[Stamped], [Stamped(1)]),
    "Pydantic dataclass": Checked(Total=1),
    "attrs converter": Converted(1),
    "rename and omit_defaults": Compact(unit_price=0),
    "array_like": struct(int, 1, array_like=True),
    "str subclass": plain(Markup, Markup("<b>")),
}


@pytest.mark.parametrize("name", SURVIVORS)
def test_a_handler_reads_what_was_recorded_however_it_wraps_the_class(name):
    data = SURVIVORS[name]
    text, kind = payload.encode(data)[0], type(data)
    wrapped = read_back({"a": [data]}, dict[str, list[kind | None]])["a"][0]
    for read in (read_back(data), wrapped):
        assert type(read) is kind
        assert dict(read) == dict(data) if isinstance(data, BaseModel) else read == data
        assert payload.encode(read)[0] == text


CHANGED = [
    ("Model.value", "asterisks", model(SecretStr, SecretStr("hush"))),
    ("Model.value", "asterisks", model(dict[str, Any], {"a": [SecretStr("hush")]})),
    ("Model.value.breed", "Dog is read as the Animal", model(list[Animal], [Dog(name="hush")])),
    ("Plain.value.note", "GiftLine is read as the Line", plain(Line | None, GiftLine("a", "hush"))),
    ("Struct.value.note", "GiftLine is read as the Line", struct(Line, GiftLine("a", "hush"))),
    ("Model.value", "Cat is read as Animal", model(Animal | Cat, Cat(name="hush"))),
    ("Model.value", "Decimal is read as str", model(str | Decimal, Decimal(1))),
    ("Model.value", "int is read as str", model(dict[int | str, str], {1: "hush"})),
    ("Model.value", "changes it", model(bytes, b"hush", ser_json_bytes="base64")),
    ("Model.value", "changes it", model(Annotated[float, PlainSerializer(round)], 1.5)),
    ("Model.value", "changes it", model(Annotated[str, AfterValidator(lambda text: text + "!")], "hush")),
    ("Model.value", "changes it", model(str, " hush", str_strip_whitespace=True)),
    ("Model.value", "2 items", model(Annotated[list[int], AfterValidator(lambda items: items[1:])], [1, 2])),
    ("Model.value.total", "changes it", model(Checked, Checked(Total=1))),
    ("Plain.value", "2 items", plain(Address, {"city": "Oslo", "street": "hush"})),
    ("Model.value.id", "changes it", model(Stamped, Stamped(1))),
    ("Model.value", "members", model(set[str], {"Hush"}, str_to_lower=True)),
    ("Model.value.name", "Cat is read as", model(BaseModel, Cat(name="hush"))),
    ("Swapped.a", "changes it", Swapped(a=1, b=2)),
    ("Cents.total", "changes it", Cents(1)),
    ("Private._total", "changes it", Private(1)),
    ("Plain.value", "whole minutes", plain(datetime, datetime(1890, 1, 1, tzinfo=PARIS))),
    ("Model.value", "whole minutes", model(time, time(9, tzinfo=PARIS))),
    ("The data", "two keys", {1: "hush", "1": "hush"}),
]


@pytest.mark.parametrize(("place", "cause", "data"), CHANGED, ids=[f"{each[0]}: {each[1]}" for each in CHANGED])
def test_a_silent_change_is_refused_by_the_fields_name_and_not_its_value(place, cause, data):
    for holder in (data, {"a": [data]}):
        with pytest.raises(InvalidEventError, match=f"{place} .*{cause}") as refused:
            payload.encode(holder)
        assert "hush" not in str(refused.value)


@dataclass
class Unresolved:
    value: "OnlyForTypeCheckers"  # noqa: F821


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("data", "written"),
    [
        (Discount(percent=90), {"pct": 90}),
        (Doubled(value=1), {"value": 1, "double": 2}),
        (model(SecretStr, SecretStr("hush"), Field(exclude=True)), {}),
        (model(int, 1, Field(0, exclude=True)), {}),
        (model(int, 1, Field(0, exclude_if=lambda value: value == 1)), {}),
        (model(dict[str, Any], {"a": (Decimal(1), {2: Line("b")})}), {"value": {"a": ["1", {"2": {"sku": "b"}}]}}),
        (model(datetime | int, datetime(2030, 10, 27, 2, 30, tzinfo=PARIS)), {"value": "2030-10-27T02:30:00+02:00"}),
        (model(Animal, type("Same", (Animal,), {})(name="a")), {"value": {"name": "a"}}),
        (model(Colour, Colour.RED, use_enum_values=True), {"value": "red"}),
        (model(int | str, 1, Field(deprecated=True)), {"value": 1}),
        (plain(str, UUID(int=0)), {"value": str(UUID(int=0))}),
        (Unresolved(1), {"value": 1}),
    ],
)
def test_what_a_class_leaves_out_adds_or_does_not_declare_is_written_as_it_asks(data, written):
    assert json.loads(payload.encode(data)[0]) == written


def test_another_producers_keys_come_before_those_that_the_model_writes():
    assert payload.reader(Discount)(b' {"percent": 1, "pct": 2}').percent == 1
    assert payload.reader(Name)(b'{"city": {"name": "Oslo"}, "first": "a", "names": ["b"]}') == Name.model_validate(
        {"city": {"name": "Oslo"}, "names": ["b"]}
    )


def test_a_class_whose_declarations_decide_is_not_tried_until_a_fields_class_gains_a_subclass():
    class Item(BaseModel, alias_generator=to_camel):
        unit_price: Decimal = Field(gt=0)

    class Order(BaseModel):
        items: list[Item]
        placed: datetime | None

    assert not any(map(round_trip.is_needed, (Order, Line, Compact, Converted)))

    class Gift(Item):
        note: str

    with pytest.raises(InvalidEventError, match=r"Order\.items\.note"):
        payload.encode(Order(items=[Gift(unitPrice=1, note="")], placed=None))


def test_subclasses_of_scalars_and_any_mapping_are_written_as_their_plain_values():
    data = {
        Markup("<a>"): Markup("<b>"),
        quoted_name("id", True): [Float64(1.5), Count(2), None],
        Count(3): MappingProxyType({Float64(0.5): ChainMap({"a": quoted_name("b", None)})}),
    }
    assert payload.encode(data)[0] == b'{"<a>":"<b>","id":[1.5,2,null],"3":{"0.5":{"a":"b"}}}'
    with pytest.raises(InvalidEventError, match="NaN"):
        payload.encode(MappingProxyType({"a": Float64("nan")}))
