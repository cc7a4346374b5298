"""Starting triq and the brokers that it is compared with, each on loopback ports of its own."""

import base64
import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
START_TIMEOUT_S = 180


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as sockets:
        return [sockets.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def eventually(ask: Callable[[], object], expected: object, seconds: float = 30) -> None:
    deadline = time.monotonic() + seconds
    while (answer := ask()) != expected:
        assert time.monotonic() < deadline, f"{answer!r} never became {expected!r}"
        time.sleep(0.05)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@contextlib.contextmanager
def running(words: list[object], log: Path, *ports: int, **variables: object) -> Iterator[None]:
    """Runs a program with its children for as long as the block does, which starts once it listens on the ports."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    with log.open("ab") as output:
        process = subprocess.Popen(
            list(map(str, words)), env=environment, stdout=output, stderr=output, start_new_session=True
        )

    def is_up() -> bool:
        assert process.poll() is None, log.read_text()[-4000:]
        return all(map(is_listening, ports))

    try:
        eventually(is_up, True, START_TIMEOUT_S)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@dataclass
class Broker:
    """The ports of a running broker. It has 0 for a protocol that it lacks."""

    mqtt: int = 0
    resp: int = 0
    amqp: int = 0
    http: int = 0

    def request(self, method: str, path: str, body: object = None, user: str = "guest") -> tuple[int, Any]:
        """The user's password is its name. triq takes any while it has no user."""
        credentials = base64.b64encode(f"{user}:{user}".encode()).decode()
        headers = {"Authorization": f"Basic {credentials}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"http://{HOST}:{self.http}/api/{path}", data, headers, method=method)
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            return response.status, json.loads(response.read() or "null")

    def must(self, method: str, path: str, body: object = None) -> Any:
        status, answer = self.request(method, path, body)
        assert status < 300, (method, path, status, answer)
        return answer


@contextlib.contextmanager
def triq(folder: Path) -> Iterator[Broker]:
    broker = Broker(*free_ports(4))
    flags = [f"--{name}={HOST}:{port}" for name, port in vars(broker).items()]
    with running([os.environ["TRIQ_BIN"], "serve", "--data-dir", folder / "data", *flags], folder / "log", broker.http):
        eventually(lambda: broker.request("GET", "health/checks/is-in-service")[0], 200)
        yield broker


@contextlib.contextmanager
def mosquitto(folder: Path, more: str = "") -> Iterator[Broker]:
    broker, config = Broker(*free_ports(1)), folder / "mosquitto.conf"
    config.write_text(f"listener {broker.mqtt} {HOST}\nallow_anonymous true\n{more}")
    with running(["mosquitto", "-c", config], folder / "mosquitto.log", broker.mqtt):
        yield broker


@contextlib.contextmanager
def rabbitmq(folder: Path) -> Iterator[Broker]:
    amqp, http, distribution, epmd = free_ports(4)
    (folder / "plugins").write_text("[rabbitmq_management, rabbitmq_shovel].")
    (folder / "rabbitmq.conf").write_text(
        f"listeners.tcp.default = {HOST}:{amqp}\nmanagement.tcp.ip = {HOST}\nmanagement.tcp.port = {http}\n"
        f"distribution.listener.interface = {HOST}\ncollect_statistics_interval = 500\n"
    )
    variables = {
        "HOME": folder,
        "ERL_EPMD_PORT": epmd,
        "RABBITMQ_NODENAME": "peer@localhost",
        "RABBITMQ_DIST_PORT": distribution,
        "RABBITMQ_CONFIG_FILE": folder / "rabbitmq.conf",
        "RABBITMQ_ENABLED_PLUGINS_FILE": folder / "plugins",
        "RABBITMQ_MNESIA_BASE": folder / "data",
        "RABBITMQ_LOG_BASE": folder,
    }
    script = os.environ.get("RABBITMQ_SERVER", "/usr/lib/rabbitmq/bin/rabbitmq-server")
    # Erlang would otherwise start an epmd that listens everywhere, and outlives the test.
    with (
        running(["epmd", "-address", HOST, "-port", epmd], folder / "epmd.log", epmd),
        running([script], folder / "log", amqp, http, **variables),
    ):
        yield Broker(amqp=amqp, http=http)
