#!/usr/bin/env python3
"""Measures streams, groups, order by key, de-duplication and delay, each beside its target.

Two rows need rabbitmq-server (3.13 or later) and valkey-server on PATH. A peer that is missing is left out.
"""

import argparse
import json
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from compare import PEERS, Server, raise_file_limit, scratch_folder, triq
from fleet import Benchmark, wait_until_ready
from scenarios import kibibytes

MANY = 10_000_000
KEY = "message.headers.properties.User-Property.key"
HOUR_MS = 3_600_000
# Long enough for the store to have written what it held back.
SETTLE_SECONDS = 2

# A server, the scheme of its URL, the flags of `triq bench`, and how many messages to send.
Run = tuple[Server, str, str, int]


def row(work: str, result: str, target: str) -> None:
    print(f"| {work} | {result} | {target} |", flush=True)


def peak(server: Server) -> str:
    return f"at most {kibibytes(server, 'VmHWM') * 1024 / 1e6:,.0f} MB resident"


def bytes_written(server: Server) -> int:
    """What it has sent towards the disk, compaction included."""
    found = re.search(r"^write_bytes: (\d+)", Path(f"/proc/{server.group}/io").read_text(), re.MULTILINE)
    if not found or found[1] == "0":
        raise SystemExit("this file system does not count the bytes that a process writes")
    return int(found[1])


class Scenarios(Benchmark):
    def __init__(self, binary: str, scale: float, runs: int) -> None:
        super().__init__(binary, scale)
        self.runs = runs

    @contextmanager
    def fresh(self) -> Iterator[Server]:
        with scratch_folder(self.binary) as folder, triq(self.binary, folder) as server:
            yield server

    def rate(self, server: Server, scheme: str, flags: str, messages: int) -> float:
        command = [self.binary, "bench", "--json", server.urls[scheme][0], "-n", str(messages), *flags.split()]
        return float(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["rate"])

    def in_turn(self, first: Run, second: Run) -> tuple[float, float]:
        """The median rate of each. They take turns, so that a change in the machine's speed meets both."""
        rates = [(self.rate(*first), self.rate(*second)) for _ in range(self.runs)]
        one, other = (sorted(side)[(self.runs - 1) // 2] for side in zip(*rates, strict=True))
        return one, other

    def beside(self, peer: str, scheme: str, flags: str, messages: tuple[int, int]) -> str:
        program, start = PEERS[peer]
        if shutil.which(program) is None:
            return f"{program} is not on PATH: not run"
        with self.fresh() as ours, scratch_folder(self.binary) as folder, start(folder) as theirs:
            own, other = self.in_turn(
                (ours, scheme, flags, self.scaled(messages[0])), (theirs, scheme, flags, self.scaled(messages[1]))
            )
        return f"{own:,.0f} a second, {own / other:.1f} times {other:,.0f}"

    def append(self) -> None:
        result = self.beside("rabbitmq", "amqp", "--queue-type stream", (2_000_000, 150_000))
        row("Append and read, AMQP, 16 B", result, "8 times a RabbitMQ stream")

    def redis_groups(self) -> None:
        result = self.beside("valkey", "redis", "--groups 5", (600_000, 150_000))
        row("Deliveries to five groups, RESP, 16 B", result, "3 times Valkey with `appendfsync always`")

    def replay(self) -> None:
        count, stream = self.scaled(MANY), "--queue-type stream --queue log --size 200"
        with scratch_folder(self.binary) as folder:
            with triq(self.binary, folder) as server:
                rate = self.rate(server, "amqp", f"{stream} --consumers 0 --window 10000", count)
                row(f"Appending {count:,} messages of 200 B", f"{rate:,.0f} a second, {peak(server)}", "")
            with triq(self.binary, folder) as server:
                wait_until_ready(server)
                rate = self.rate(server, "amqp", f"{stream} --producers 0 --window 10000", count)
                result = f"{rate:,.0f} a second, {peak(server)}"
                row("Replaying them after a restart", result, "1,000,000 a second, under 150 MB")

    def written(self) -> None:
        count = self.scaled(500_000)

        def each_with(groups: int) -> float:
            with self.fresh() as server:
                wait_until_ready(server)
                before = bytes_written(server)
                self.rate(server, "amqp", f"--groups {groups} --queue log --size 200", count)
                time.sleep(SETTLE_SECONDS)
                return (bytes_written(server) - before) / count

        one, twenty = each_with(1), each_with(20)
        result = f"{twenty:,.0f} B a message, {twenty / one:.2f} times the {one:,.0f} B of one group"
        row("Bytes written with 20 groups, 200 B", result, "At most 1.5 times")

    def with_rule(self, messages: str, rule: str) -> str:
        """The plain queue gets the same messages, so that only the rule differs."""
        count = self.scaled(2_000_000)
        with self.fresh() as server:
            plain, ruled = self.in_turn(
                (server, "amqp", messages, count), (server, "amqp", f"{messages} {rule}", count)
            )
        return f"{ruled:,.0f} a second, {ruled / plain:.0%} of {plain:,.0f}"

    def order(self) -> None:
        result = self.with_rule("--keys 10000", f"--argument x-order-key={KEY}")
        row("Order by key, 10,000 keys", result, "50% of the plain rate")

    def dedup(self) -> None:
        count, window = self.scaled(MANY), f"--argument x-dedup-window={HOUR_MS}"
        with self.fresh() as server:
            plain = self.rate(server, "amqp", "--message-ids", count)
        with self.fresh() as server:
            rate = self.rate(server, "amqp", f"--message-ids --queue once {window}", count)
            result = f"{rate:,.0f} a second, {rate / plain:.0%} of {plain:,.0f}; {peak(server)}"
        row(f"De-duplication, until the window holds {count:,} ids", result, "60% of the plain rate, under 400 MB")

    def delay(self) -> None:
        count = self.scaled(MANY)
        with self.fresh() as server:
            flags = f"--queue later --consumers 0 --window 10000 --header x-opt-delivery-delay={HOUR_MS}"
            result = f"Stored at {self.rate(server, 'amqp', flags, count):,.0f} a second, {peak(server)}"
        row(f"{count:,} delayed messages of 16 B", result, "Under 150 MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triq", default="target/release/triq", help="the binary")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every count")
    parser.add_argument("--runs", type=int, default=3, help="of the short runs, the median rate is shown")
    parser.add_argument("--only", default="", help="append, replay, written, groups, order, dedup or delay")
    options = parser.parse_args()
    raise_file_limit()
    run = Scenarios(str(Path(options.triq).resolve()), options.scale, options.runs)
    scenarios: dict[str, Callable[[], None]] = {
        "append": run.append,
        "replay": run.replay,
        "written": run.written,
        "groups": run.redis_groups,
        "order": run.order,
        "dedup": run.dedup,
        "delay": run.delay,
    }
    print("| Work | Result | Target |\n|---|---|---|")
    failed = []
    for name, scenario in scenarios.items():
        if options.only in name:
            try:
                scenario()
            except subprocess.CalledProcessError:
                row(name, "`triq bench` failed", "")
                failed.append(name)
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
