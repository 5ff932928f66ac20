"""Produce a message that Kafka allows and its client libraries do not: one with a header name of any bytes."""

import socket
import struct
import time


def produce(bootstrap_servers, topic, value, headers):
    """Version 3 of the Produce request, to partition 0. Every length must be under 64."""
    fields = b"".join(_sized(name) + _sized(content) for name, content in headers)
    record = _sized(b"\0\0\0\x01" + _sized(value) + bytes([len(headers) * 2]) + fields)  # no key
    now = int(time.time() * 1000)
    checked = struct.pack(">hiqqqhii", 0, 0, now, now, -1, -1, -1, 1) + record
    batch = struct.pack(">qiibI", 0, len(checked) + 9, -1, 2, _crc32c(checked)) + checked
    request = struct.pack(">hhihhhiih", 0, 3, 1, -1, -1, -1, 30_000, 1, len(topic)) + topic.encode()
    request += struct.pack(">iii", 1, 0, len(batch)) + batch
    host, port = bootstrap_servers.split(":")
    with socket.create_connection((host, int(port)), timeout=30) as link:
        link.sendall(struct.pack(">i", len(request)) + request)
        answer = link.makefile("rb").read(24 + len(topic))
    assert answer[-2:] == b"\0\0", f"error code {answer[-2:].hex()}"


def _sized(content):
    return bytes([len(content) * 2]) + content


def _crc32c(content):
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF
