#!/usr/bin/env python3
"""Measures latency at a fixed, moderate rate: beside each protocol's own broker, and while a 2 GB backlog is purged.

It needs the same programs on PATH as compare.py. A peer that is missing is left out.
"""

import argparse
import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from compare import PEERS, Server, scratch_folder, triq
from scenarios import connect, resp

RATE = 2000
SECONDS = 10
BACKLOG_MESSAGES = 2_000_000
SETTLE_SECONDS = 10
# The protocol, its name, its peer, and the arguments for that.
WORK = [
    ("amqp", "AMQP", "rabbitmq", "--queue-type quorum"),
    ("redis", "RESP", "valkey", ""),
    ("mqtt", "MQTT QoS 1", "mosquitto", "--topic-qos 1"),
]


def probe(binary: str, server: Server, scheme: str, arguments: str, meanwhile: Callable[[], None] | None = None) -> str:
    """`meanwhile` runs two seconds in."""
    load = ["--rate", str(RATE), "-n", str(RATE * SECONDS), "--size", "200", *arguments.split()]
    with subprocess.Popen([binary, "bench", "--json", *server.urls[scheme], *load], stdout=subprocess.PIPE) as bench:
        if meanwhile:
            time.sleep(2)
            meanwhile()
        output = bench.communicate()[0]
    if bench.returncode != 0:
        raise SystemExit("the load failed")
    at = json.loads(output)["latency_ms"]
    return " | ".join(f"{at[name]:.1f}" for name in ("p50", "p99", "p999", "max"))


def purge_over_amqp(server: Server) -> None:
    def call(channel: int, method: tuple[int, int], fields: bytes, has_answer: bool = True) -> None:
        payload = method[0].to_bytes(2) + method[1].to_bytes(2) + fields
        connection.sendall(b"\x01" + channel.to_bytes(2) + len(payload).to_bytes(4) + payload + b"\xce")
        if has_answer and read_method() in (b"\x00\x0a\x00\x32", b"\x00\x14\x00\x28"):
            raise SystemExit("the purge was refused")

    def read_method() -> bytes:
        return replies.read(int.from_bytes(replies.read(7)[3:]) + 1)[:4]

    with connect(server, "amqp") as connection, connection.makefile("rb") as replies:
        connection.sendall(b"AMQP\x00\x00\x09\x01")
        read_method()
        call(0, (10, 11), bytes(4) + b"\x05PLAIN\x00\x00\x00\x0c\x00guest\x00guest\x05en_US")
        call(0, (10, 31), b"\x00\x01\x00\x02\x00\x00\x00\x00", has_answer=False)
        call(0, (10, 40), b"\x01/\x00\x00")
        call(1, (20, 10), b"\x00")
        call(1, (50, 30), b"\x00\x00\x05big-0\x00")


def during_purge(binary: str, server: Server, scheme: str, arguments: str) -> str:
    fill = ["--queue", "big", "--consumers", "0", "--size", "1024", "-n", str(BACKLOG_MESSAGES)]
    subprocess.run([binary, "bench", *server.urls[scheme], *fill], check=True, stdout=subprocess.DEVNULL)
    purge = purge_over_amqp if scheme == "amqp" else lambda server: resp(server, ["XTRIM big-0 MAXLEN 0"])
    return probe(binary, server, scheme, arguments, lambda: purge(server))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triq", default="target/release/triq", help="the binary")
    parser.add_argument("--only", default="", help="AMQP, RESP or MQTT")
    parser.add_argument("--purges", type=int, default=1, help="how often to purge, since one run often misses a stall")
    options = parser.parse_args()
    binary = str(Path(options.triq).resolve())
    print("| Work | Broker | p50, ms | p99 | p99.9 | Longest |\n|---|---|--:|--:|--:|--:|")
    for scheme, name, peer, for_peer in (work for work in WORK if options.only in work[1]):
        program, start = PEERS[peer]
        brokers: list[tuple[str, Callable[[Path], AbstractContextManager[Server]], str]]
        brokers = [("triq", partial(triq, binary), "")]
        brokers += [(peer, start, for_peer)] if shutil.which(program) else []
        for broker, launch, arguments in brokers:
            # Freeing the gigabytes that the broker before has left can stall this one's fsyncs.
            os.sync()
            time.sleep(SETTLE_SECONDS)
            with scratch_folder(binary) as folder, launch(folder) as server:
                print(f"| {name} | {broker} | {probe(binary, server, scheme, arguments)} |", flush=True)
                # MQTT has no purge.
                for _ in range(0 if scheme == "mqtt" else options.purges):
                    waits = during_purge(binary, server, scheme, arguments)
                    print(f"| {name}, while another queue is purged | {broker} | {waits} |", flush=True)


if __name__ == "__main__":
    main()
