"""Count what the database and Kafka have, by reading them directly and not from the services' reports."""

import json
from contextlib import closing
from dataclasses import dataclass

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition
from sqlalchemy import select
from sqlalchemy.orm import Session

from outbox.console.demo.shop import TOPIC, Invoice, Order
from outbox.errors import OutboxError

KAFKA_SECONDS = 30


@dataclass
class Tally:
    orders: list[int]
    published: list[int]  # the order in each message
    invoices: list[tuple[int, int]]  # customer and order, as they were written

    def totals(self) -> dict[str, int]:
        return {
            "orders committed": len(self.orders),
            "events published": len(set(self.published)),
            "duplicates absorbed": len(self.published) - len(set(self.published)),
            "invoices written": len(self.invoices),
        }

    def faults(self) -> list[str]:
        by_customer = sorted(self.invoices, key=lambda invoice: invoice[0])
        checks = {
            "Kafka does not hold exactly the committed orders.": set(self.published) == set(self.orders),
            "Orders and invoices are not one to one.": sorted(order for _, order in self.invoices) == self.orders,
            "A customer's invoices are out of order.": by_customer == sorted(by_customer),
        }
        return [fault for fault, holds in checks.items() if not holds]


def take(session: Session, bootstrap_servers: str) -> Tally:
    orders = session.scalars(select(Order.id).order_by(Order.id))
    invoices = session.execute(select(Invoice.customer, Invoice.order_id).order_by(Invoice.id))
    with closing(_client(bootstrap_servers, "counts")) as reader:
        ends = _ends(reader)
        reader.assign([TopicPartition(TOPIC, number, OFFSET_BEGINNING) for number in ends])
        messages = reader.consume(sum(ends.values()), KAFKA_SECONDS)
    if len(messages) < sum(ends.values()) or any(message.error() for message in messages):
        raise OutboxError("Kafka did not return the whole topic.")
    published = [json.loads(message.value() or "")["order_id"] for message in messages]
    return Tally(list(orders), published, [(customer, order) for customer, order in invoices])


def lag(bootstrap_servers: str, group: str) -> int:
    """How many messages the group has not committed."""
    with closing(_client(bootstrap_servers, group)) as client:
        ends = _ends(client)
        committed = client.committed([TopicPartition(TOPIC, number) for number in ends], KAFKA_SECONDS)
    return sum(ends[each.partition] - max(each.offset, 0) for each in committed)


def _client(bootstrap_servers: str, group: str) -> Consumer:
    return Consumer({"bootstrap.servers": bootstrap_servers, "group.id": group, "enable.auto.commit": False})


def _ends(client: Consumer) -> dict[int, int]:
    numbers = client.list_topics(TOPIC, KAFKA_SECONDS).topics[TOPIC].partitions
    return {number: client.get_watermark_offsets(TopicPartition(TOPIC, number), KAFKA_SECONDS)[1] for number in numbers}
