#!/usr/bin/env python3
"""Measures what very many small things cost triq: sessions, queues, connections and retained messages.

The scenarios on a cluster need a binary built with `--features fdb`, and fdbserver and fdbcli on PATH.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from compare import START_SECONDS, Server, cpu_seconds, free_port, raise_file_limit, running, scratch_folder, triq
from scenarios import kibibytes, resp

# Long enough for unused queues to be unloaded, and for the allocator to give their memory back.
SETTLE_SECONDS = 45
CREATING_CLIENTS = 100


def row(scenario: str, result: str) -> None:
    print(f"| {scenario} | {result} |", flush=True)


def resident(server: Server) -> str:
    return f"{kibibytes(server, 'VmRSS') * 1024 / 1e6:,.0f} MB resident"


def wait_until_ready(server: Server) -> None:
    deadline, direct = time.monotonic() + START_SECONDS, urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while time.monotonic() < deadline:
        try:
            direct.open(f"{server.urls['http'][0]}/readyz").close()
            return
        except urllib.error.HTTPError:
            time.sleep(0.02)
    raise SystemExit("triq did not get ready")


class Benchmark:
    """The binary under test, and the scale at which its scenarios run."""

    def __init__(self, binary: str, scale: float) -> None:
        self.binary, self.scale = binary, scale

    def scaled(self, count: int) -> int:
        return max(10, round(count * self.scale))


class Scenarios(Benchmark):
    def command(self, server: Server, shape: str) -> list[str]:
        url = server.urls["amqp" if shape.startswith("temporary-queues") else "mqtt"][0]
        return [self.binary, "bench", "--json", "--size", "64", url, "--shape", *shape.split()]

    def bench(self, server: Server, shape: str) -> Any:
        return json.loads(subprocess.run(self.command(server, shape), check=True, stdout=subprocess.PIPE).stdout)

    @contextmanager
    def connected(self, server: Server, arguments: str) -> Iterator[None]:
        with subprocess.Popen(self.command(server, f"onboard --hold {arguments}"), stdout=subprocess.PIPE) as devices:
            try:
                if not (devices.stdout and devices.stdout.readline()):
                    raise SystemExit("the devices did not connect")
                yield
            finally:
                devices.kill()

    def sessions(self, share_a_topic: bool) -> None:
        count = self.scaled(1_000_000)
        name = f"{count:,} offline sessions, {'all on one topic' if share_a_topic else 'each with its own topic'}"
        some = min(count, 1000)
        resume = f"resume --fleet f --devices {some}"
        with scratch_folder(self.binary) as folder:
            with triq(self.binary, folder) as server:
                shared = "--shared-topic" if share_a_topic else ""
                rates = self.bench(server, f"onboard --fleet f --offline --devices {count} {shared}")["rate_by_tenth"]
                row(name, f"The first tenth join at {rates[0]:,.0f} a second, the last at {rates[-1]:,.0f}")
                row("Once all have left", resident(server))
            began = time.monotonic()
            with triq(self.binary, folder) as server:
                self.bench(server, f"{resume} -n 0")
                row(f"From a start after `kill -9` until {some:,} have resumed", f"{time.monotonic() - began:.1f} s")
                if share_a_topic:
                    seconds = self.bench(server, "broadcast --fleet f --offline -n 1")["seconds"]
                    self.bench(server, f"{resume} -n {some}")
                    row("One broadcast to all", f"Confirmed in {seconds:.2f} s")
                row("After that", resident(server))

    def queues(self) -> None:
        count = self.scaled(100_000)

        def idle_cost(server: Server) -> str:
            time.sleep(SETTLE_SECONDS)
            cpu = cpu_seconds(server.group)
            time.sleep(10)
            return f"{resident(server)}, {(cpu_seconds(server.group) - cpu) / 10:.1%} of a core"

        def create(server: Server, numbers: range) -> None:
            for at in range(0, len(numbers), 1000):
                resp(server, [f"MQ CREATE unused-{number}" for number in numbers[at : at + 1000]])

        with scratch_folder(self.binary) as folder:
            with triq(self.binary, folder) as server, ThreadPoolExecutor(CREATING_CLIENTS) as clients:
                began = time.monotonic()
                list(clients.map(lambda n: create(server, range(n, count, CREATING_CLIENTS)), range(CREATING_CLIENTS)))
                row(f"Making {count:,} queues", f"{count / (time.monotonic() - began):,.0f} a second")
                row("While they are unused", idle_cost(server))
            began = time.monotonic()
            with triq(self.binary, folder) as server:
                wait_until_ready(server)
                ready = time.monotonic() - began
                resp(server, [f"MQ PUSH unused-{number} payload x" for number in range(0, count, count // 10)])
                pushed = time.monotonic() - began
                row("From a start after `kill -9`", f"Ready in {ready:.1f} s, ten pushes confirmed in {pushed:.1f} s")
                row("After that start", idle_cost(server))

    def connections(self) -> None:
        count = self.scaled(10_000)
        for kind, flag in [("clean", "--clean"), ("persistent", "")]:
            with scratch_folder(self.binary) as folder, triq(self.binary, folder) as server:
                # What the first few cost is mostly made once for the node.
                with self.connected(server, f"--devices {count // 10} {flag}"):
                    time.sleep(2)
                    before = kibibytes(server, "VmRSS")
                    with self.connected(server, f"--devices {count} {flag}"):
                        time.sleep(10)
                        each = (kibibytes(server, "VmRSS") - before) / count
                row(f"{count:,} idle subscribed connections with {kind} sessions", f"{each:.1f} KiB each")

    def retained(self) -> None:
        count = self.scaled(1_000_000)
        with scratch_folder(self.binary) as folder, triq(self.binary, folder) as server:
            before = kibibytes(server, "VmRSS")
            rate = self.bench(server, f"retained --fleet f --devices {count} -n {self.scaled(10_000)}")["rate"]
            time.sleep(10)
            each = (kibibytes(server, "VmRSS") - before) * 1024 / count
            stored = sum(file.stat().st_blocks * 512 for file in folder.rglob("*") if file.is_file()) / count
            result = f"{each:.0f} B each resident, {stored:.0f} B on disk; {rate:,.0f} wildcard subscriptions a second"
            row(f"{count:,} retained messages of 64 B", result)

    @contextmanager
    def two_nodes(self) -> Iterator[list[Server]]:
        with scratch_folder(self.binary) as folder, ExitStack() as stack:
            port, file = free_port(), str(folder / "fdb.cluster")
            Path(file).write_text(f"triq:bench@127.0.0.1:{port}\n")
            database = ["fdbserver", "-C", file, "-p", f"127.0.0.1:{port}", "-d", "data", "-L", "."]
            stack.enter_context(running([*database, "--knob_min_available_space_ratio=0"], [port], folder))
            configure = ["fdbcli", "-C", file, "--timeout", "60", "--exec", "configure new single ssd"]
            subprocess.run(configure, check=True, stdout=subprocess.DEVNULL)
            nodes = []
            for name in "ab":
                (folder / name).mkdir()
                flags = ["--fdb-cluster-file", file, "--cluster", f"127.0.0.1:{free_port()}"]
                nodes.append(stack.enter_context(triq(self.binary, folder / name, *flags)))
                wait_until_ready(nodes[-1])
            yield nodes

    def cluster(self) -> None:
        with self.two_nodes() as (a, b):
            for name, shape in [
                ("new devices", f"onboard --devices {self.scaled(10_000)}"),
                ("commands", f"commands --devices {self.scaled(2000)} -n {self.scaled(100_000)}"),
                ("temporary queues", f"temporary-queues -n {self.scaled(5000)}"),
            ]:
                other_node = f"--receive {b.urls['mqtt'][0]}" if name == "commands" else ""
                row(
                    f"Two nodes on FoundationDB: {name}",
                    f"{self.bench(a, f'{shape} {other_node}')['rate']:,.0f} a second",
                )

    def failover(self) -> None:
        count = self.scaled(10_000)
        fleet = f"--fleet f --devices {count}"
        with self.two_nodes() as (a, b), self.connected(a, fleet):
            self.bench(b, f"commands --offline {fleet} -n {2 * count}")
            os.kill(a.group, signal.SIGKILL)
            began = time.monotonic()
            # This fails unless every device finds its session, and both of its unacknowledged commands.
            self.bench(b, f"resume {fleet} -n {2 * count}")
            result = f"All resumed on the other in {time.monotonic() - began:.1f} s, with nothing lost"
            row(f"`kill -9` of a node with {count:,} devices", result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triq", default="target/release/triq", help="the binary")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every count")
    parser.add_argument(
        "--only", default="", help="sessions, broadcast, queues, connections, retained, cluster or failover"
    )
    options = parser.parse_args()
    raise_file_limit()
    run = Scenarios(str(Path(options.triq).resolve()), options.scale)
    scenarios: dict[str, Callable[[], None]] = {
        "sessions": lambda: run.sessions(share_a_topic=False),
        "broadcast": lambda: run.sessions(share_a_topic=True),
        "queues": run.queues,
        "connections": run.connections,
        "retained": run.retained,
        "cluster": run.cluster,
        "failover": run.failover,
    }
    print("| Scenario | Result |\n|---|---|")
    for name, scenario in scenarios.items():
        if options.only not in name:
            continue
        if name in ("cluster", "failover") and shutil.which("fdbserver") is None:
            row(name, "fdbserver is not on PATH: not run")
        else:
            scenario()


if __name__ == "__main__":
    main()
