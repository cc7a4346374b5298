#!/usr/bin/env python3
"""Measures how long other work waits while triq does a great deal of background work."""

import argparse
import math
import random
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from compare import Server, cpu_seconds, scratch_folder, triq
from scenarios import connect, resp

PROBE_PAUSE = 0.005
DELAYED = 500_000
MESSAGES = 1_000_000
EXPIRIES_A_SECOND = 2000


@contextmanager
def redis(server: Server) -> Iterator[Callable[[str], bytes]]:
    """Gives a function that runs a command whose reply is a number or one string."""
    with connect(server, "redis") as connection, connection.makefile("rb") as replies:

        def call(command: str) -> bytes:
            connection.sendall(f"{command}\r\n".encode())
            if (reply := replies.readline()).startswith(b"-"):
                raise SystemExit(f"{command}: {reply!r}")
            return replies.readline().strip() if reply.startswith(b"$") else reply[1:].strip()

        yield call


def packet(first: int, content: bytes) -> bytes:
    length, head = len(content), [first]
    while length > 127:
        length, head = length >> 7, [*head, length & 127 | 128]
    return bytes([*head, length]) + content


def text(value: str) -> bytes:
    return len(value).to_bytes(2) + value.encode()


def publish(topic: str, body: bytes, expiry_s: int | None = None) -> bytes:
    properties = b"\x00" if expiry_s is None else b"\x05\x02" + expiry_s.to_bytes(4)
    return packet(0x30, text(topic) + properties + body)


def mqtt(server: Server, name: str) -> socket.socket:
    """An MQTT 5 client without keep-alive."""
    connection = connect(server, "mqtt")
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(packet(0x10, text("MQTT") + b"\x05\x02\x00\x00\x00" + text(name)))
    connection.recv(1024)
    return connection


def send_all(server: Server, packets: Iterable[bytes]) -> None:
    """Returns once they are stored, which the answer to a last publish at QoS 1 shows."""
    with mqtt(server, "flood") as connection, connection.makefile("wb") as output:
        output.writelines(packets)
        output.write(packet(0x32, text("end") + b"\x00\x01\x00"))
        output.flush()
        connection.recv(1024)


def summary(seconds: list[float]) -> str:
    ordered = sorted(seconds)
    return f"{ordered[len(ordered) * 99 // 100] * 1000:.0f} ms | {ordered[-1] * 1000:.0f} ms"


def push_latencies(server: Server, queues: list[str], is_done: Callable[[], bool]) -> list[float]:
    latencies = []
    with redis(server) as call:
        while not is_done():
            for queue in queues:
                began = time.monotonic()
                call(f"MQ PUSH {queue} payload x")
                latencies.append(time.monotonic() - began)
            time.sleep(PROBE_PAUSE)
    return latencies


def trim(binary: str, server: Server) -> None:
    resp(server, ["MQ CREATE big-0", "MQ CREATE other"])
    fill = ["--queue", "big", "--existing", "--consumers", "0", "--size", "1024", "-n", str(MESSAGES)]
    subprocess.run([binary, "bench", *server.urls["amqp"], *fill], check=True, stdout=subprocess.DEVNULL)
    resp(server, ["MQ CREATE big-0 MAXLEN 1"])
    began = time.monotonic()
    with redis(server) as call:
        waits = push_latencies(server, ["big-0", "other"], lambda: int(call("MQ DLQLEN big-0")) >= MESSAGES)
    work = f"A million 1 KiB messages are trimmed into dead letters, in {time.monotonic() - began:.0f} s"
    print(f"| {work} | A push to that queue or another | {summary(waits)} |", flush=True)


def delayed(server: Server) -> None:
    resp(server, ["MQ CREATE due TOPIC flood"])
    due = math.ceil(time.time()) + 20
    send_all(server, (publish(f"$delayed/{due}/flood", b"x") for _ in range(DELAYED)))
    if time.time() > due - 1:
        raise SystemExit("the delayed messages took too long to store")
    time.sleep(due - 1 - time.time())
    lateness: list[float] = []
    with mqtt(server, "probe") as probe, probe.makefile("rb") as received, redis(server) as call:
        probe.sendall(packet(0x82, b"\x00\x01\x00" + text("probe") + b"\x00"))
        received.read(6)

        def listen() -> None:
            while (body := received.read(received.read(2)[1])[-8:]) != bytes(8):
                lateness.append(time.monotonic() - int.from_bytes(body) / 1e9 - 1)

        listener = threading.Thread(target=listen)
        listener.start()
        while int(call("XLEN due")) < DELAYED:
            probe.sendall(publish("$delayed/1/probe", time.monotonic_ns().to_bytes(8)))
            time.sleep(PROBE_PAUSE * 4)
        work = f"500,000 delayed messages fall due together, and go in {time.time() - due:.0f} s"
        probe.sendall(publish("$delayed/1/probe", bytes(8)))
        listener.join()
    print(f"| {work} | Another client's delayed message, past its time | {summary(lateness)} |", flush=True)


def expiries(server: Server) -> None:
    resp(server, ["MQ CREATE mixed", "MQ CREATE other"])
    longest_s = MESSAGES // EXPIRIES_A_SECOND
    bodies = [random.randbytes(1024) for _ in range(1000)]
    send_all(server, (publish("$queue/mixed", bodies[n % 1000], random.randint(1, longest_s)) for n in range(MESSAGES)))
    time.sleep(10)
    began, cpu = time.monotonic(), cpu_seconds(server.group)
    time.sleep(10)
    load = (cpu_seconds(server.group) - cpu) / 10
    waits = push_latencies(server, ["mixed", "other"], lambda: time.monotonic() > began + 25)
    work = f"2,000 of a million 1 KiB messages expire each second, for {load:.0%} of a core"
    print(f"| {work} | A push to that queue or another | {summary(waits)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triq", default="target/release/triq", help="the binary")
    parser.add_argument("--only", default="", help="trim, delayed or expiries")
    options = parser.parse_args()
    binary = Path(options.triq).resolve()
    scenarios: dict[str, Callable[[Server], None]] = {
        "trim": lambda server: trim(str(binary), server),
        "delayed": delayed,
        "expiries": expiries,
    }
    print("| Background work | What waits | p99 | Longest |\n|---|---|--:|--:|")
    for name, scenario in scenarios.items():
        if options.only in name:
            with scratch_folder(str(binary)) as folder, triq(str(binary), folder) as server:
                scenario(server)


if __name__ == "__main__":
    main()
