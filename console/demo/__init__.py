"""`outbox demo`: a `shop`, a `scenario` in which its services are killed, and the `counts` of what arrived."""
