#!/usr/bin/env python3
"""Measures triq alone: what its features, many queues, a large backlog and idle connections cost."""

import argparse
import json
import re
import socket
import subprocess
import time
from pathlib import Path

from compare import Server, cpu_seconds, measure, raise_file_limit, scratch_folder, triq

MESSAGES = 2_000_000
BACKLOG = 10_000_000


def connect(server: Server, scheme: str) -> socket.socket:
    return socket.create_connection(("127.0.0.1", int(server.urls[scheme][0].rpartition(":")[2])))


def resp(server: Server, commands: list[str]) -> None:
    """Runs commands whose replies are one line each."""
    with connect(server, "redis") as connection, connection.makefile("rb") as replies:
        connection.sendall("".join(f"{command}\r\n" for command in commands).encode())
        for command in commands:
            if (reply := replies.readline()).startswith(b"-"):
                raise SystemExit(f"{command}: {reply!r}")


def subscriber(server: Server, filters: list[str]) -> socket.socket:
    """An MQTT 3.1.1 client without keep-alive."""
    connection = connect(server, "mqtt")
    packets = [b"\x10\x0c\x00\x04MQTT\x04\x02\x00\x00\x00\x00"]
    packets += [bytes([0x82, len(text) + 5, 0, 1, 0, len(text)]) + text.encode() + b"\x01" for text in filters]
    connection.sendall(b"".join(packets))
    with connection.makefile("rb") as replies:
        if replies.read(4 + 5 * len(filters))[-1] != 1:
            raise SystemExit("a subscription was refused")
    return connection


def kibibytes(server: Server, row: str) -> int:
    found = re.search(rf"{row}:\s+(\d+)", Path(f"/proc/{server.group}/status").read_text())
    return int(found[1]) if found else 0


class Scenarios:
    def __init__(self, binary: str, runs: int) -> None:
        self.binary, self.runs = binary, runs

    def relative(self, name: str, plain: tuple[Server, str, str], other: tuple[Server, str, str]) -> None:
        """The two take turns, so that a change in the machine's speed meets both."""
        rates = [[measure(self.binary, *side, MESSAGES).rate for side in (plain, other)] for _ in range(self.runs)]
        base, rate = (sorted(side)[(self.runs - 1) // 2] for side in zip(*rates, strict=True))
        print(f"| {name} | {rate:,.0f} a second, {rate / base:.0%} of {base:,.0f} |", flush=True)

    def features(self) -> None:
        with (
            scratch_folder(self.binary) as a,
            scratch_folder(self.binary) as b,
            triq(self.binary, a) as bare,
            triq(self.binary, b) as server,
        ):
            plain = (bare, "amqp", "")
            keys = "LASTVALUE map_to_range(message.payload,1,10000)"
            limit = "MAXLEN 100000 OVERFLOW reject-publish"
            resp(server, [f"MQ CREATE keys-0 MAXDELIVERY 0 {keys}", f"MQ CREATE limit-0 MAXDELIVERY 0 {limit}"])
            self.relative("AMQP to MQTT", plain, (server, "amqp", f"--receive {server.urls['mqtt'][0]}"))
            self.relative("Last value, 10,000 keys", plain, (server, "amqp", "--queue keys --existing"))
            self.relative("Length limit", plain, (server, "amqp", "--queue limit --existing"))
            many = "--producers 100 --consumers 100 --queues 100"
            self.relative("100 producers, consumers and queues", plain, (server, "amqp", many))
            resp(server, [f"MQ CREATE idle-{number}" for number in range(10_000)])
            self.relative("Beside 10,000 idle queues", plain, (server, "amqp", ""))
            others = [subscriber(server, [f"other/{client}/+/{n}" for n in range(100)]) for client in range(1000)]
            topics = "--topic-qos 0 --window 5000"
            self.relative("QoS 0 beside 100,000 other subscriptions", (bare, "mqtt", topics), (server, "mqtt", topics))
            for other in others:
                other.close()

    def idle(self) -> None:
        with scratch_folder(self.binary) as folder, triq(self.binary, folder) as server:
            before = kibibytes(server, "VmRSS")
            clients = [subscriber(server, [f"device/{number}"]) for number in range(10_000)]
            cpu = cpu_seconds(server.group)
            time.sleep(10)
            each, load = (kibibytes(server, "VmRSS") - before) / len(clients), (cpu_seconds(server.group) - cpu) / 10
            print(f"| 10,000 idle subscribed MQTT connections | {each:.1f} KiB each, {load:.1%} of a core |")

    def backlog(self) -> None:
        def bench(server: Server, side: str) -> str:
            command = [self.binary, "bench", "--json", *server.urls["amqp"], "-n", str(BACKLOG), "--size", "200"]
            output = subprocess.run([*command, "--queue", "b", side, "0"], check=True, stdout=subprocess.PIPE).stdout
            return (
                f"{json.loads(output)['rate']:,.0f} a second, at most {kibibytes(server, 'VmHWM') >> 10} MiB resident"
            )

        with scratch_folder(self.binary) as folder:
            with triq(self.binary, folder) as server:
                print(f"| Filling a queue with 10 million 200-byte messages | {bench(server, '--consumers')} |")
            began = time.monotonic()
            with triq(self.binary, folder) as server:
                resp(server, ["MQ PEEK b-0"])
                print(f"| From a start after `kill -9` to reading it | {time.monotonic() - began:.2f} s |")
                print(f"| Draining it | {bench(server, '--producers')} |", flush=True)
                time.sleep(30)
                size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
                print(f"| The data folder 30 s later | {size >> 20} MiB |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triq", default="target/release/triq", help="the binary")
    parser.add_argument("--runs", type=int, default=3, help="the median rate is shown")
    options = parser.parse_args()
    raise_file_limit()
    scenarios = Scenarios(str(Path(options.triq).resolve()), options.runs)
    print("| Scenario | Result |\n|---|---|")
    scenarios.features()
    scenarios.idle()
    scenarios.backlog()


if __name__ == "__main__":
    main()
