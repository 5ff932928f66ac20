"""An order in each of the registry's formats. Each call makes a new class, which a test may declare."""

from dataclasses import make_dataclass
from datetime import UTC, datetime
from decimal import Decimal

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

import outbox

FORMATS = ["avro", "json_schema", "protobuf"]
AT = datetime(2030, 1, 2, 3, 4, 5, 6, UTC)
MONEY = {"type": "bytes", "logicalType": "decimal", "precision": 10, "scale": 2}
INSTANT = {"type": "long", "logicalType": "timestamp-micros"}

_MONEY_FILE = """
name: "money.proto" package: "shop" syntax: "proto3"
message_type { name: "Money" field { name: "cents" number: 1 type: TYPE_INT64 label: LABEL_OPTIONAL } }"""
_ORDER_FILE = """
name: "order.proto" package: "shop" syntax: "proto3" dependency: "money.proto"
message_type { name: "Unused" }
message_type {
    name: "Order"
    field { name: "order_id" number: %d type: TYPE_INT64 label: LABEL_OPTIONAL }
    field { name: "lines" number: 9 type: TYPE_MESSAGE type_name: ".shop.Money" label: LABEL_REPEATED }
}"""


def avro_record(name="Order", **fields):
    """A pair is a type and its default."""
    described = [
        {"name": key} | ({"type": it[0], "default": it[1]} if isinstance(it, tuple) else {"type": it})
        for key, it in fields.items()
    ]
    return {"type": "record", "name": name, "namespace": "shop", "fields": described}


def protobuf_order(id_number=1):
    pool = descriptor_pool.DescriptorPool()
    for text in (_MONEY_FILE, _ORDER_FILE % id_number):
        pool.Add(text_format.Parse(text, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("shop.Order"))


def declared_order(registry, form, topic="orders", type="order.placed"):
    """The class, and a function from an id to an instance."""
    if form == "protobuf":
        kind, codec, rest = protobuf_order(), registry.protobuf(), {"lines": [{"cents": 150}]}
    else:
        kind = make_dataclass("Order", [("order_id", int), ("total", Decimal), ("at", datetime)])
        schema = avro_record(order_id="long", total=MONEY, at=INSTANT)
        codec = registry.avro(schema) if form == "avro" else registry.json_schema()
        rest = {"total": Decimal("1.50"), "at": AT}
    outbox.event(topic, type=type, key="order_id", codec=codec)(kind)
    return kind, lambda order_id: kind(order_id=order_id, **rest)
