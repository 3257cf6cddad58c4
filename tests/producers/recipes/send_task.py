"""Sends one task with Celery: send_task.py BROKER_URL QUEUE OPTIONS_AS_JSON"""

import json
import sys

from celery import Celery


def send(url: str, queue: str, options: dict[str, object]) -> None:
    with Celery(broker=url, broker_transport_options={"confirm_publish": True}) as app:
        app.send_task("billing.charge", args=[7], kwargs={"cents": 250}, queue=queue, **options)


if __name__ == "__main__":
    send(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))
