"""`outbox demo`: a `shop` whose services are killed in the course of a `story`, and a `tally` of what arrived."""
