"""Libraries that were written for Redis, run on triq as they are."""

import asyncio
import datetime
import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import redis
from servers import HOST, eventually, running

HERE = Path(__file__).parent


def assert_no_command_was_lacking(tmp_path):
    assert "that triq lacks" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize("adapter", ["createAdapter", "createShardedAdapter"])
def test_socket_io_servers_reach_and_fetch_each_others_sockets(triq, tmp_path, adapter):
    subprocess.run(["node", HERE / "socket-io.js", f"redis://{HOST}:{triq.resp}", adapter], check=True, timeout=120)
    assert_no_command_was_lacking(tmp_path)


def test_taskiq_runs_tasks_at_once_and_on_a_schedule(triq, tmp_path, monkeypatch):
    monkeypatch.setenv("REDIS_URL", url := f"redis://{HOST}:{triq.resp}/2")
    jobs, taskiq = importlib.import_module("jobs"), [sys.executable, "-m", "taskiq"]
    worker = [*taskiq, "worker", "jobs:broker", "--app-dir", HERE, "--workers", 1]
    scheduler = [*taskiq, "scheduler", "jobs:scheduler", "--app-dir", HERE, "--update-interval", 1]

    async def send():
        await jobs.broker.startup()
        tasks = [await jobs.add.kiq(number, 1) for number in range(20)]
        results = [await task.wait_result(timeout=60) for task in tasks]
        assert [result.return_value for result in results] == list(range(1, 21))
        soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=2)
        await jobs.add.kicker().with_task_id("scheduled").schedule_by_time(jobs.source, soon, 40, 2)
        async with asyncio.timeout(90):
            while not await jobs.broker.result_backend.is_result_ready("scheduled"):
                await asyncio.sleep(0.1)
        assert (await jobs.broker.result_backend.get_result("scheduled")).return_value == 42
        await jobs.broker.shutdown()

    with running(worker, tmp_path / "worker.log"), running(scheduler, tmp_path / "scheduler.log"):
        asyncio.run(send())
        eventually(lambda: redis.Redis.from_url(url).keys("schedule:*"), [])
    assert_no_command_was_lacking(tmp_path)
