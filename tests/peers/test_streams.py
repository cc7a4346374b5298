"""Streams: RabbitMQ's forms, on a real RabbitMQ and on triq, and FastStream as it is."""

import asyncio
import datetime
import time

import pika
import pytest
from faststream.rabbit import Channel, QueueType, RabbitBroker, RabbitQueue
from faststream.redis import RedisBroker, StreamSub
from pika.exceptions import ChannelClosedByBroker, ConnectionClosedByBroker
from servers import HOST

STREAM = {"x-queue-type": "stream"}


def stream_of(channel, name, count):
    """Each message is confirmed before the next, so that RabbitMQ gives each a chunk of its own."""
    channel.queue_declare(name, durable=True, arguments=STREAM | {"x-max-age": "1h", "x-max-length-bytes": 10**9})
    for number in range(count):
        channel.basic_publish("", name, str(number))


def start_reading(channel, name, arguments, prefetch=100, settle=None):
    """Returns a function that waits for a message with a given body, and gives all offsets up to it."""
    seen = []

    def take(_channel, method, properties, body):
        seen.append((properties.headers["x-stream-offset"], body))
        (settle or channel.basic_ack)(method.delivery_tag)

    def until(last):
        deadline = time.monotonic() + 30
        while not seen or seen[-1][1] != last:
            assert time.monotonic() < deadline, (arguments, seen)
            channel.connection.process_data_events(0.05)
        return [offset for offset, _ in seen]

    channel.basic_qos(prefetch_count=prefetch)
    channel.basic_consume(name, take, arguments=arguments)
    return until


def refusal(action):
    with pytest.raises((ChannelClosedByBroker, ConnectionClosedByBroker)) as closed:
        action()
    return f"{closed.value.reply_code} {closed.value.reply_text}"


def test_a_reader_starts_at_every_form_of_offset(broker, connect, name):
    writer, now = connect(broker), datetime.datetime.now(datetime.UTC)
    stream_of(writer, name, 3)
    hour = datetime.timedelta(hours=1)
    starts = [("first", 0), ("last", 2), ("next", 3), (1, 1), ("1h", 0), (now - hour, 0), (now + hour, 3)]
    readers = [(start_reading(connect(broker), name, {"x-stream-offset": at}), first) for at, first in starts]
    readers.append((start_reading(connect(broker), name, {}), 3))
    writer.basic_publish("", name, "end")
    assert [until(b"end") for until, _ in readers] == [list(range(first, 4)) for _, first in readers]


def test_a_settlement_only_returns_credit(broker, version_4, connect, name):
    stream_of(connect(broker), name, 3)
    for settlement in ("basic_ack", "basic_nack", "basic_reject"):
        channel = connect(broker)
        until = start_reading(channel, name, {"x-stream-offset": "first"}, 1, getattr(channel, settlement))
        assert until(b"2") == [0, 1, 2]


def test_a_filter_lets_its_value_through(broker, version_4, connect, name):
    channel = connect(broker)
    stream_of(channel, name, 1)
    for value in ("red", "blue"):
        channel.basic_publish("", name, value, pika.BasicProperties(headers={"x-stream-filter-value": value}))
    assert start_reading(channel, name, {"x-stream-offset": 0, "x-stream-filter": "blue"})(b"blue") == [2]


def test_what_a_stream_cannot_do_is_refused(broker, version_4, connect, name):
    stream_of(connect(broker), name, 0)
    connect(broker).queue_declare(plain := name + "q", durable=True)

    def declare(arguments=None, durable=True, **flags):
        connect(broker).queue_declare(name + "n", durable=durable, arguments=STREAM | (arguments or {}), **flags)

    def consume(queue=name, prefetch=1, shared=0, **options):
        channel = connect(broker)
        channel.basic_qos(prefetch_count=prefetch)
        if shared:
            channel.basic_qos(prefetch_count=shared, global_qos=True)
        channel.basic_consume(queue, print, **options)

    for action, code, text in [
        (lambda: declare(durable=False), 406, "invalid property 'non-durable' for queue"),
        (lambda: declare(auto_delete=True), 406, "invalid property 'auto-delete' for queue"),
        (lambda: declare(exclusive=True), 406, "invalid property 'exclusive-owner' for queue"),
        (lambda: declare({"x-message-ttl": 1}), 406, "invalid arg 'x-message-ttl' for queue"),
        (lambda: declare({"x-max-age": "1w"}), 406, "invalid arg 'x-max-age' for queue"),
        (lambda: connect(broker).queue_declare(name, durable=True), 406, "inequivalent arg"),
        (lambda: consume(prefetch=0), 406, "consumer prefetch count is not set for"),
        (lambda: consume(auto_ack=True), 540, "automatic acknowledgement not supported by stream"),
        (lambda: consume(shared=1), 540, "does not support global qos"),
        (lambda: consume(plain, arguments={"x-stream-offset": 0}), 406, "invalid arg 'x-stream-offset' for queue"),
        (lambda: connect(broker).basic_get(name), 540, "basic.get not supported by stream queues"),
        (lambda: connect(broker).queue_purge(name), 540, "queue.purge not supported by stream queues"),
    ]:
        refused = refusal(action)
        assert refused.startswith(str(code)) and text in refused, refused


async def collect(inbox, count):
    async with asyncio.timeout(60):
        return [await inbox.get() for _ in range(count)]


def test_faststream_runs_two_groups_on_one_redis_stream(triq, tmp_path):
    async def run():
        broker, inboxes = RedisBroker(f"redis://{HOST}:{triq.resp}"), [asyncio.Queue(), asyncio.Queue()]

        @broker.subscriber(stream=StreamSub("orders", group="billing", consumer="b1"))
        async def bill(order: dict):
            await inboxes[0].put(order["n"])

        @broker.subscriber(stream=StreamSub("orders", group="audit", consumer="a1"))
        async def audit(order: dict):
            await inboxes[1].put(order["n"])

        await broker.start()
        try:
            for number in range(20):
                await broker.publish({"n": number}, stream="orders")
            assert [await collect(inbox, 20) for inbox in inboxes] == [list(range(20))] * 2
        finally:
            await broker.stop()

    asyncio.run(run())
    assert "that triq lacks" not in (tmp_path / "log").read_text()


def test_faststream_replays_a_stream_queue(broker, name):
    async def run(published):
        app, inbox = RabbitBroker(f"amqp://guest:guest@{HOST}:{broker.amqp}/"), asyncio.Queue()
        queue = RabbitQueue(name, queue_type=QueueType.STREAM, durable=True)

        @app.subscriber(queue, channel=Channel(prefetch_count=3), consume_args={"x-stream-offset": "first"})
        async def take(number: int):
            await inbox.put(number)

        await app.start()
        try:
            for number in published:
                await app.publish(number, queue=name)
            assert await collect(inbox, 10) == list(range(10))
        finally:
            await app.stop()

    asyncio.run(run(range(10)))
    asyncio.run(run([]))
