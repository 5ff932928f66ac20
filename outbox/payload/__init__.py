"""An event's data as JSON, and back. What is recorded is what a handler reads with the same class, or it is refused."""

from outbox.payload.encoding import encode as encode
from outbox.payload.reading import reader as reader
