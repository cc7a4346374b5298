#!/usr/bin/env python3
"""Measures how fast devices connect with a token each, and how long a fleet's users take to import.

It exits with 1 if tokens connect at less than half the anonymous rate, or if the import takes over a minute.
"""

import argparse
import base64
import hashlib
import hmac
import json
import os
import selectors
import socket
import statistics
import struct
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from compare import Server, cpu_seconds, raise_file_limit, scratch_folder, triq
from fleet import row, wait_until_ready

SECRET = "the secret of the benchmark's issuer"
ADMIN_PASSWORD = "the benchmark's administrator"
CONNECTING_AT_ONCE = 200
CONNACK_ACCEPTED = b"\x20\x02\x00\x00"
IMPORT_SECONDS_MAX = 60
PAGE_SIZE = 500


def token(device: str) -> str:
    def part(data: bytes) -> str:
        return base64.urlsafe_b64encode(data).rstrip(b"=").decode()

    acl = [{"permission": "allow", "action": "all", "topic": "devices/${clientid}/#"}]
    claims = {"sub": device, "exp": int(time.time()) + 3600, "acl": acl}
    signed = ".".join(part(json.dumps(fields).encode()) for fields in [{"alg": "HS256", "typ": "JWT"}, claims])
    return f"{signed}.{part(hmac.digest(SECRET.encode(), signed.encode(), 'sha256'))}"


def connect_packet(device: str, password: str | None) -> bytes:
    """MQTT 3.1.1, with a clean session and no keep-alive."""
    texts = [device] if password is None else [device, device, password]
    body = b"\0\4MQTT\4" + (b"\x02" if password is None else b"\xc2") + b"\0\0"
    body += b"".join(struct.pack(">H", len(text)) + text.encode() for text in texts)
    high, low = divmod(len(body), 128)
    return b"\x10" + bytes([low | 128, high] if high else [low]) + body


def connect_all(server: Server, packets: list[bytes]) -> tuple[float, float]:
    """The seconds until all are connected, and the processor seconds that the broker has used for it."""
    port, left = int(server.urls["mqtt"][0].rsplit(":", 1)[1]), packets[::-1]
    with ExitStack() as devices, selectors.DefaultSelector() as waiting:
        began, cpu = time.monotonic(), cpu_seconds(server.group)
        while left or waiting.get_map():
            while left and len(waiting.get_map()) < CONNECTING_AT_ONCE:
                device = devices.enter_context(socket.socket())
                # A reset leaves no port waiting, which would slow the next run down.
                device.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                device.connect(("127.0.0.1", port))
                device.sendall(left.pop())
                waiting.register(device, selectors.EVENT_READ)
            answered = waiting.select(60)
            if not answered or any(os.read(key.fd, 4) != CONNACK_ACCEPTED for key, _ in answered):
                raise SystemExit("a device was not let in")
            for key, _ in answered:
                waiting.unregister(key.fd)
        return time.monotonic() - began, cpu_seconds(server.group) - cpu


def get(server: Server, path: str) -> Any:
    login = base64.b64encode(f"admin:{ADMIN_PASSWORD}".encode()).decode()
    request = urllib.request.Request(server.urls["http"][0] + path, headers={"Authorization": f"Basic {login}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


@contextmanager
def node(binary: str, config: dict[str, Any]) -> Iterator[tuple[Server, Path]]:
    with scratch_folder(binary) as folder:
        (folder / "triq.conf").write_text(json.dumps(config))
        with triq(binary, folder, "--config", "triq.conf") as server:
            wait_until_ready(server)
            yield server, folder


def tokens(binary: str, count: int, runs: int) -> bool:
    devices = [f"device-{number}" for number in range(count)]
    kinds = {
        "anonymously": ({}, [connect_packet(device, None) for device in devices]),
        "with a token each": (
            {"authentication": [{"mechanism": "jwt", "secret": SECRET}]},
            [connect_packet(device, token(device)) for device in devices],
        ),
    }
    measured: dict[str, list[tuple[float, float]]] = {kind: [] for kind in kinds}
    for _ in range(runs):
        for kind, (config, packets) in kinds.items():
            with node(binary, config) as (server, _):
                measured[kind].append(connect_all(server, packets))
    rates = []
    for kind, results in measured.items():
        seconds, cpu = map(statistics.median, zip(*results, strict=True))
        rates.append(count / seconds)
        row(f"{count:,} devices connect {kind}", f"{rates[-1]:,.0f} a second, {cpu / count * 1e6:,.0f} µs of CPU each")
    row("Tokens against the anonymous rate", f"{rates[1] / rates[0]:.0%}")
    return bool(rates[1] >= rates[0] / 2)


def users(binary: str, count: int) -> bool:
    def line(number: int) -> str:
        salt = f"{number:032x}"
        return f"device-{number},{hashlib.sha256(f'{salt}password-{number}'.encode()).hexdigest()},{salt},false\n"

    with node(binary, {"admin": {"password": ADMIN_PASSWORD}}) as (server, folder):
        file = folder / "users.csv"
        file.write_text("user_id,password_hash,salt,is_superuser\n" + "".join(map(line, range(count))))
        command = [binary, "user", "import", str(file), "--from", "emqx", "--write-topic", "devices/${username}/#"]
        login = {"TRIQ_URL": server.urls["http"][0], "TRIQ_USER": "admin", "TRIQ_PASSWORD": ADMIN_PASSWORD}
        began = time.monotonic()
        subprocess.run(command, env=os.environ | login, check=True, stdout=subprocess.DEVNULL)
        seconds = time.monotonic() - began
        row(f"Importing {count:,} of EMQX's users", f"{seconds:.1f} s")

        began, pages = time.monotonic(), range(1, count // PAGE_SIZE + 2)
        listed = (get(server, f"/api/users?page={page}&page_size={PAGE_SIZE}")["items"] for page in pages)
        if len({user["name"] for page in listed for user in page}) != count + 1:
            raise SystemExit("the pages do not hold every user")
        row(f"Listing them in pages of {PAGE_SIZE}", f"{(time.monotonic() - began) / len(pages) * 1000:.0f} ms a page")
        connect_all(server, [connect_packet(f"device-{count - 1}", f"password-{count - 1}")])
    return seconds <= IMPORT_SECONDS_MAX


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triq", default="target/release/triq", help="the binary")
    parser.add_argument("--devices", type=int, default=10_000, help="0 leaves the connections out")
    parser.add_argument("--runs", type=int, default=3, help="of each kind of connection, of which the median counts")
    parser.add_argument("--users", type=int, default=100_000, help="0 leaves the import out")
    options = parser.parse_args()
    raise_file_limit()
    binary = str(Path(options.triq).resolve())
    print("| Scenario | Result |\n|---|---|")
    are_met = [
        not options.devices or tokens(binary, options.devices, options.runs),
        not options.users or users(binary, options.users),
    ]
    raise SystemExit(0 if all(are_met) else 1)


if __name__ == "__main__":
    main()
