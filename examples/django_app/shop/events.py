from dataclasses import dataclass
from decimal import Decimal

import outbox


@outbox.event("shop-orders", type="order.placed", key="order_id")
@dataclass
class OrderPlaced:
    order_id: int
    total: Decimal


@outbox.event("shop-invoices", type="invoice.issued", key="invoice_id")
@dataclass
class InvoiceIssued:
    invoice_id: int
    email: str
