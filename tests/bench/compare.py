#!/usr/bin/env python3
"""Runs `triq bench` against triq and against each protocol's own broker, in turn, on loopback.

It needs rabbitmq-server (3.13 or later for MQTT 5), valkey-server and mosquitto on PATH.
A peer that is missing is left out. The relay, which shows the machine's limit, is built with rustc.
"""

import argparse
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

START_SECONDS = 120


@dataclass(frozen=True)
class Server:
    """`urls` go before the arguments of a run. All of the server's processes are in the group `group`."""

    group: int
    urls: dict[str, list[str]]


@dataclass(frozen=True)
class Work:
    name: str
    scheme: str
    peer: str
    for_triq: str
    for_peer: str
    # Enough for a second or more of each.
    messages: tuple[int, int]


def shape(name: str, kind: str, peer: str, counts: tuple[int, int]) -> Work:
    sizes = [f"--devices {count}" if kind == "onboard" else "" for count in counts]
    ours, theirs = (f"--shape {kind} --size 64 {size}" for size in sizes)
    return Work(f"Fleet: {name} ({peer})", "amqp" if kind == "temporary-queues" else "mqtt", peer, ours, theirs, counts)


WORKERS = "--window 1 --producers 64 --consumers 64"
WORK = [
    Work("Limit: 16 B", "amqp", "relay", "", "", (3_000_000, 3_000_000)),
    Work("Limit: 1 KiB", "amqp", "relay", "--size 1024", "--size 1024", (500_000, 500_000)),
    Work("Limit: one at a time", "amqp", "relay", "--window 1", "--window 1", (8000, 8000)),
    Work(
        "AMQP, 64 producers and workers (quorum)",
        "amqp",
        "rabbitmq",
        WORKERS,
        f"{WORKERS} --queue-type quorum",
        (100_000, 20_000),
    ),
    Work("AMQP, 16 B (quorum)", "amqp", "rabbitmq", "", "--queue-type quorum", (3_000_000, 100_000)),
    Work("AMQP, 1 KiB (classic)", "amqp", "rabbitmq", "--size 1024", "--size 1024", (500_000, 60_000)),
    Work(
        "AMQP, one at a time (quorum)", "amqp", "rabbitmq", "--window 1", "--window 1 --queue-type quorum", (8000, 3000)
    ),
    Work("RESP, 16 B", "redis", "valkey", "", "", (2_000_000, 300_000)),
    Work("RESP, 1 KiB", "redis", "valkey", "--size 1024", "--size 1024", (500_000, 80_000)),
    Work("RESP, one at a time", "redis", "valkey", "--window 1", "--window 1", (6000, 6000)),
    Work("MQTT QoS 1, 16 B", "mqtt", "mosquitto", "", "--topic-qos 1", (3_000_000, 100_000)),
    Work(
        "MQTT QoS 0, 16 B",
        "mqtt",
        "mosquitto",
        "--topic-qos 0 --window 5000",
        "--topic-qos 0 --window 5000",
        (6_000_000, 200_000),
    ),
    shape("New devices", "onboard", "rabbitmq", (10_000, 2000)),
    shape("New devices", "onboard", "mosquitto", (10_000, 10_000)),
    shape("Commands", "commands", "mosquitto", (200_000, 100_000)),
    shape("Broadcast", "broadcast", "mosquitto", (300, 100)),
    shape("Telemetry", "telemetry", "mosquitto", (200_000, 100_000)),
    shape("Retained, by wildcard", "retained", "mosquitto", (20_000, 20_000)),
    shape("Temporary queues", "temporary-queues", "rabbitmq", (20_000, 2000)),
]


def raise_file_limit() -> None:
    """Whatever is started afterwards inherits the limit."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))


@contextmanager
def scratch_folder(binary: str) -> Iterator[Path]:
    """Beside the binary, since a temporary folder may be in memory, where an fsync costs nothing."""
    with tempfile.TemporaryDirectory(dir=Path(binary).parent) as folder:
        yield Path(folder)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(
    command: list[str], ports: list[int], folder: Path, environment: dict[str, str] | None = None
) -> Iterator[int]:
    log = folder / f"{Path(command[0]).name}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | (environment or {}), stdout=output, stderr=output, process_group=0
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while not all(map(is_listening, ports)):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{command[0]} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)
        yield process.pid
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def triq(binary: str, folder: Path, *arguments: str) -> Iterator[Server]:
    ports = {flag: free_port() for flag in ("mqtt", "resp", "amqp", "http")}
    mqtt, resp, amqp, http = (f"127.0.0.1:{port}" for port in ports.values())
    command = [binary, "--mqtt", mqtt, "--resp", resp, "--amqp", amqp, "--http", http, *arguments]
    # As for Mosquitto: a subscriber that falls behind must lose nothing.
    with running(command, list(ports.values()), folder, {"TRIQ_MQTT__MAX_MQUEUE_LEN": "infinity"}) as group:
        urls = {"amqp": [f"amqp://{amqp}"], "redis": [f"redis://{resp}"], "http": [f"http://{http}"]}
        yield Server(group, urls | {"mqtt": [f"mqtt://{mqtt}", "--setup", *urls["redis"]]})


@contextmanager
def rabbitmq(folder: Path) -> Iterator[Server]:
    port, mqtt, mapper = free_port(), free_port(), free_port()
    (folder / "plugins").write_text("[rabbitmq_mqtt].")
    (folder / "rabbitmq.conf").write_text(
        f"listeners.tcp.1 = 127.0.0.1:{port}\ndistribution.listener.interface = 127.0.0.1\n"
        f"mqtt.listeners.tcp.1 = 127.0.0.1:{mqtt}\nmqtt.tcp_listen_options.backlog = 1024\n"
    )
    environment = {
        "HOME": str(folder),
        "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
        "RABBITMQ_MNESIA_BASE": str(folder / "data"),
        "RABBITMQ_LOG_BASE": str(folder),
        "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
        "RABBITMQ_NODENAME": "bench@localhost",
        "RABBITMQ_DIST_PORT": str(free_port()),
        "ERL_EPMD_ADDRESS": "127.0.0.1",
        "ERL_EPMD_PORT": str(mapper),
    }
    # Erlang would otherwise start a port mapper of its own, which outlives it.
    with (
        running(["epmd"], [mapper], folder, environment),
        running(["rabbitmq-server"], [port, mqtt], folder, environment) as group,
    ):
        yield Server(group, {"amqp": [f"amqp://127.0.0.1:{port}"], "mqtt": [f"mqtt://127.0.0.1:{mqtt}"]})


@contextmanager
def valkey(folder: Path) -> Iterator[Server]:
    port = free_port()
    durable = ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
    with running(["valkey-server", "--bind", "127.0.0.1", "--port", str(port), *durable], [port], folder) as group:
        yield Server(group, {"redis": [f"redis://127.0.0.1:{port}"]})


@contextmanager
def mosquitto(folder: Path) -> Iterator[Server]:
    port = free_port()
    settings = "allow_anonymous true\nmax_inflight_messages 1000\nmax_queued_messages 0\nset_tcp_nodelay true"
    (folder / "mosquitto.conf").write_text(f"listener {port} 127.0.0.1\n{settings}\n")
    with running(["mosquitto", "-c", "mosquitto.conf"], [port], folder) as group:
        yield Server(group, {"mqtt": [f"mqtt://127.0.0.1:{port}"]})


@contextmanager
def relay(folder: Path) -> Iterator[Server]:
    port, source = free_port(), Path(__file__).with_name("relay.rs")
    subprocess.run(["rustc", "--edition=2024", "-O", "--out-dir", folder, source], check=True)
    with running([str(folder / "relay"), str(port), "relay.data"], [port], folder) as group:
        yield Server(group, {"amqp": [f"amqp://127.0.0.1:{port}"]})


PEERS: dict[str, tuple[str, Callable[[Path], AbstractContextManager[Server]]]] = {
    "relay": ("rustc", relay),
    "rabbitmq": ("rabbitmq-server", rabbitmq),
    "valkey": ("valkey-server", valkey),
    "mosquitto": ("mosquitto", mosquitto),
}


def cpu_seconds(group: int) -> float:
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = path.read_text().rpartition(")")[2].split()
        except OSError:
            continue
        if int(fields[2]) == group:
            ticks += int(fields[11]) + int(fields[12])
    return ticks / os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True, order=True)
class Result:
    rate: float
    broker_us: float
    bench_us: float


def measure(binary: str, server: Server, scheme: str, arguments: str, messages: int) -> Result:
    broker, bench = cpu_seconds(server.group), os.times()
    urls = server.urls[scheme][:1] if "--shape" in arguments else server.urls[scheme]
    command = [binary, "bench", "--json", "-n", str(messages), *urls, *arguments.split()]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    after, messages = os.times(), report["messages"]
    bench_seconds = after.children_user + after.children_system - bench.children_user - bench.children_system
    return Result(report["rate"], (cpu_seconds(server.group) - broker) / messages * 1e6, bench_seconds / messages * 1e6)


def compare(binary: str, ours: Server, theirs: Server, work: Work, runs: int) -> str:
    own_runs, peer_runs = [], []
    for _ in range(runs):
        own_runs.append(measure(binary, ours, work.scheme, work.for_triq, work.messages[0]))
        peer_runs.append(measure(binary, theirs, work.scheme, work.for_peer, work.messages[1]))
    own, peer = sorted(own_runs)[(runs - 1) // 2], sorted(peer_runs)[(runs - 1) // 2]
    cells = [work.name, f"{own.rate:,.0f}", f"{peer.rate:,.0f}", f"{own.rate / peer.rate:.2f}"]
    return "| " + " | ".join([*cells, f"{own.broker_us:.2f}", f"{peer.broker_us:.1f}", f"{own.bench_us:.2f}"]) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triq", default="target/release/triq", help="the binary")
    parser.add_argument("--runs", type=int, default=3, help="the run with the median rate is shown")
    parser.add_argument("--only", default="", help="only work whose name has this text")
    options = parser.parse_args()
    binary = str(Path(options.triq).resolve())
    raise_file_limit()
    print("| Work | triq, a second | Peer, a second | Ratio | triq, µs of CPU each | Peer, µs | Load generator, µs |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for peer, (program, start) in PEERS.items():
        chosen = [work for work in WORK if work.peer == peer and options.only in work.name]
        if chosen and shutil.which(program) is None:
            print(f"| {program} is not on PATH: not run |")
        elif chosen:
            with scratch_folder(binary) as folder, triq(binary, folder) as ours, start(folder) as theirs:
                for work in chosen:
                    print(compare(binary, ours, theirs, work, options.runs), flush=True)


if __name__ == "__main__":
    main()
