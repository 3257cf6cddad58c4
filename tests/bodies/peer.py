"""A service that follows the formats by itself: peer.py ADDRESS LOGIN PASSWORD FOLDER

It sends a gzip body by claim check to `q`, and prints the body that comes back on `out`.
"""

import gzip
import sys
import uuid
from pathlib import Path

import amqp

STORED = b"\xac\x01\x01"


def exchange(channel: amqp.Channel, folder: Path) -> bytes:
    key = str(uuid.uuid4())
    partial = folder / f"{key}.partial"
    partial.write_bytes(gzip.compress(b"from python " * 1000))
    partial.rename(folder / key)
    channel.basic_publish(amqp.Message(STORED + key.encode(), content_encoding="gzip"), routing_key="q")

    answers: list[amqp.Message] = []
    channel.basic_consume("out", callback=answers.append, no_ack=True)
    while not answers:
        channel.connection.drain_events(timeout=120)
    body = bytes(answers[0].body)
    assert body.startswith(STORED) and answers[0].content_encoding == "gzip"
    return gzip.decompress((folder / body[len(STORED) :].decode()).read_bytes())


if __name__ == "__main__":
    address, login, password, folder = sys.argv[1:]
    with amqp.Connection(address, login, password, virtual_host=login) as connection:
        channel = connection.channel()
        channel.auto_decode = False
        sys.stdout.buffer.write(exchange(channel, Path(folder)))
