"""An application of taskiq's, as its manual would have it. REDIS_URL is the broker."""

import os

from taskiq import TaskiqScheduler
from taskiq_redis import ListQueueBroker, ListRedisScheduleSource, RedisAsyncResultBackend

url = os.environ["REDIS_URL"]
broker = ListQueueBroker(url).with_result_backend(RedisAsyncResultBackend(url, result_ex_time=600))
source = ListRedisScheduleSource(url)
scheduler = TaskiqScheduler(broker, [source])


@broker.task
async def add(a: int, b: int) -> int:
    return a + b
