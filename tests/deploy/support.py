"""Running programs, and waiting for them."""

import base64
import contextlib
import json
import os
import signal
import ssl
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/triq"
PATIENCE_S = 120


def run(*words, stdin=None, **options):
    done = subprocess.run(list(map(str, words)), input=stdin, capture_output=True, text=True, **options)
    if done.returncode:
        raise Failed(done.stdout + done.stderr)
    return done.stdout


class Failed(Exception):
    """A program's exit status was not 0."""


@contextlib.contextmanager
def server(log, *words, **options):
    with open(log, "w") as output:
        process = subprocess.Popen(list(map(str, words)), stdout=output, stderr=output, process_group=0, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def eventually(ask):
    """The first answer that is true."""
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            if answer := ask():
                return answer
            problem = repr(answer)
        except (OSError, Failed) as error:
            problem = error
        assert time.monotonic() < deadline, problem
        time.sleep(0.1)


def request(url, login=None, method="GET", body=None):
    """The status and the text. As a kubelet's probe, it takes any certificate."""
    headers = {"Content-Type": "application/json"}
    if login:
        headers["Authorization"] = "Basic " + base64.b64encode(":".join(login).encode()).decode()
    data = None if body is None else json.dumps(body).encode()
    trusting = urllib.request.HTTPSHandler(context=ssl._create_unverified_context())
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting)
    try:
        with opener.open(urllib.request.Request(url, data, headers, method=method), timeout=PATIENCE_S) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
