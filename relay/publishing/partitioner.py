"""Which partition a key goes to, as librdkafka decides it.

The producer places keys itself. The hashes here only let the relay skip the keys of a partition that is stuck, and a
wrong answer would cost time, not order.
"""

import struct
import zlib
from collections.abc import Callable

from outbox.settings import Settings

DEFAULT = "murmur2_random"
_MASK = 0xFFFFFFFF


def _murmur2(key: bytes) -> int:
    mix, whole = 0x5BD1E995, len(key) & ~3
    state = 0x9747B28C ^ len(key)
    for (word,) in struct.iter_unpack("<I", key[:whole]):
        word = word * mix & _MASK
        state = (state * mix ^ (word ^ word >> 24) * mix) & _MASK
    if whole < len(key):
        state = (state ^ int.from_bytes(key[whole:], "little")) * mix & _MASK
    state = (state ^ state >> 13) * mix & _MASK
    return (state ^ state >> 15) & 0x7FFFFFFF


def _fnv1a(key: bytes) -> int:
    state = 0x811C9DC5
    for byte in key:
        state = (state ^ byte) * 0x01000193 & _MASK
    return min(state, _MASK + 1 - state)  # the absolute value of the signed number


_HASHES: dict[str, Callable[[bytes], int]] = {"murmur2": _murmur2, "consistent": zlib.crc32, "fnv1a": _fnv1a}


def chosen(settings: Settings) -> str:
    """librdkafka takes the property under either name."""
    return str(settings.kafka.get("topic.partitioner") or settings.kafka.get("partitioner", DEFAULT))


def for_topic(partitioner: str, partitions: int) -> Callable[[bytes], int]:
    hashed = _HASHES[partitioner.removesuffix("_random")]
    return lambda key: hashed(key) % partitions
