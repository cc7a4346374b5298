import contextlib
import uuid

import pika
import pytest
import servers
from servers import HOST


@pytest.fixture
def triq(tmp_path):
    with servers.triq(tmp_path) as broker:
        yield broker


@pytest.fixture
def name():
    """For what a test makes on a broker that it shares with other tests."""
    return f"t{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="session")
def rabbitmq(tmp_path_factory):
    with servers.rabbitmq(tmp_path_factory.mktemp("rabbitmq")) as broker:
        yield broker


@pytest.fixture(params=["rabbitmq", "triq"])
def broker(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def version_4(broker):
    # RabbitMQ listens a moment before it can answer this.
    servers.eventually(lambda: broker.request("GET", "overview")[0], 200)
    version = broker.must("GET", "overview")["rabbitmq_version"]
    if not version.startswith(("4.0", "4.1", "4.2")):
        pytest.skip(f"RabbitMQ {version} differs here from 4.2, which triq follows")


@pytest.fixture
def connect():
    def close(connection):
        if connection.is_open:
            connection.close()

    def open_channel(broker, vhost="/"):
        connection = pika.BlockingConnection(pika.ConnectionParameters(HOST, broker.amqp, vhost))
        connections.callback(close, connection)
        channel = connection.channel()
        channel.confirm_delivery()
        return channel

    with contextlib.ExitStack() as connections:
        yield open_channel
