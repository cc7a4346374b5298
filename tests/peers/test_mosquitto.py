"""A test that takes `broker` runs on a real Mosquitto and on triq, and expects the same of both."""

import contextlib
import queue
import socket
import subprocess

import pytest
import servers
from paho.mqtt import client as mqtt
from servers import HOST, eventually


@pytest.fixture
def mosquitto(tmp_path):
    with servers.mosquitto(tmp_path) as broker:
        yield broker


@pytest.fixture(params=["mosquitto", "triq"])
def broker(request):
    return request.getfixturevalue(request.param)


class Client:
    def __init__(self, broker):
        self.events = queue.Queue()
        self.paho = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        self.paho.on_message = lambda _, __, it: self.events.put((it.topic, it.payload.decode(), bool(it.retain)))
        self.paho.on_subscribe = lambda *_: self.events.put("subscribed")
        self.paho.connect(HOST, broker.mqtt)
        self.paho.loop_start()

    def close(self):
        self.paho.disconnect()
        self.paho.loop_stop()

    def subscribe(self, topic):
        self.paho.subscribe(topic, 1)
        assert self.next() == "subscribed"
        return self

    def publish(self, topic, body, retain=False):
        self.paho.publish(topic, body, 1, retain).wait_for_publish(30)

    def next(self, seconds=30):
        with contextlib.suppress(queue.Empty):
            return self.events.get(timeout=seconds)

    def rest(self):
        return list(iter(lambda: self.next(0.5), None))


@pytest.fixture
def connect():
    with contextlib.ExitStack() as clients:
        yield lambda broker: clients.enter_context(contextlib.closing(Client(broker)))


@pytest.fixture
def edge(broker, connect, tmp_path):
    """A Mosquitto with a default bridge to `broker`, in both directions."""
    (folder := tmp_path / "edge").mkdir()
    bridge = f"connection hub\naddress {HOST}:{broker.mqtt}\nremote_clientid edge\ntopic plant/# both 1\n"
    with servers.mosquitto(folder, bridge) as edge:
        here, there = connect(broker), connect(edge).subscribe("plant/ready")
        eventually(lambda: here.publish("plant/ready", "") or there.next(0.2) is not None, True)
        there.rest()
        yield edge


def test_a_bridge_carries_each_message_once_in_either_direction(broker, edge, connect):
    hub, far = connect(broker).subscribe("plant/#"), connect(edge).subscribe("plant/#")
    for sender, topic in [(hub, "plant/down"), (far, "plant/up")]:
        sent = [(topic, str(number), False) for number in range(20)]
        for _, body, _ in sent:
            sender.publish(topic, body)
        assert [[client.next() for _ in sent] for client in (hub, far)] == [sent, sent]
    assert [hub.rest(), far.rest()] == [[], []]


def test_a_bridge_keeps_retained_messages_retained_and_tells_of_its_state(broker, edge, connect):
    for source, target, topic in [(broker, edge, "plant/down"), (edge, broker, "plant/up")]:
        live = connect(target).subscribe(topic)
        connect(source).publish(topic, "kept", retain=True)
        assert live.next() == (topic, "kept", False)
        assert connect(target).subscribe(topic).next() == (topic, "kept", True)
    state = "$SYS/broker/connection/edge/state"
    assert connect(broker).subscribe(state).next() == (state, "1", True)


class Wire:
    """An MQTT 5 client for what Paho will not send. Its packets, and those that it reads, stay under 128 bytes."""

    def __init__(self, broker, client_id):
        self.socket = socket.create_connection((HOST, broker.mqtt), timeout=30)
        self.send(0x10, text("MQTT") + bytes([5, 2, 0, 60, 0]) + text(client_id))
        assert self.read()[1][1] == 0

    def send(self, first, body):
        self.socket.sendall(bytes([first, len(body)]) + body)

    def read(self):
        first, size = self.socket.recv(2, socket.MSG_WAITALL)
        return first, self.socket.recv(size, socket.MSG_WAITALL) if size else b""


def text(value):
    return len(value).to_bytes(2) + value.encode()


def test_a_message_that_a_member_of_a_group_refuses_is_discarded(broker, connect):
    member, sender = Wire(broker, "member"), connect(broker)
    member.send(0x82, b"\0\1\0" + text("$share/g/t") + b"\1")
    assert member.read()[0] == 0x90
    bodies = []
    for body in ("refused", "next"):
        sender.publish("t", body)
        _, packet = member.read()
        bodies.append(packet[6:].decode())
        member.send(0x40, packet[3:5] + b"\x80")
    member.send(0xC0, b"")
    assert (bodies, member.read()[0]) == (["refused", "next"], 0xD0)


def test_a_topic_with_a_control_character_does_not_make_mosquittos_client_hang_up(broker, connect):
    sender = Wire(broker, "sender")
    sender.send(0x33, text("hall/\tlamp") + b"\0\1\0odd")
    # Mosquitto closes the connection, and triq acknowledges.
    sender.socket.recv(1)
    connect(broker).publish("hall/plain", "plain", retain=True)

    words = ["mosquitto_sub", "-h", HOST, "-p", str(broker.mqtt), "-t", "hall/#", "-v", "-W", "2"]
    said = subprocess.run(words, capture_output=True, text=True)

    assert "hall/plain plain" in said.stdout and "\t" not in said.stdout
    assert said.stderr.strip() == "Timed out"
