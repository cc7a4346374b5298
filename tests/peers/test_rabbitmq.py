"""A test that takes `broker` runs on a real RabbitMQ and on triq, and expects the same of both."""

import pika
import pytest
from pika.exceptions import ChannelClosedByBroker, ProbableAccessDeniedError
from servers import HOST, eventually

EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}
QUORUM = {"x-queue-type": "quorum"}


def declare(channel, queue, arguments=None):
    return channel.queue_declare(queue, durable=True, arguments=arguments)


def depth(channel, queue):
    return channel.queue_declare(queue, passive=True).method.message_count


def drain(channel, queue):
    return [(properties, body) for _, properties, body in iter(lambda: channel.basic_get(queue, True), (None,) * 3)]


def reject_one(channel, queue):
    channel.basic_reject(channel.basic_get(queue)[0].delivery_tag, requeue=False)


def test_a_dead_letter_is_routed_on_the_headers_of_its_death(broker, connect, name):
    channel = connect(broker)
    channel.exchange_declare(name, "headers")
    declare(channel, name, {"x-dead-letter-exchange": name})
    for reason in ("rejected", "expired"):
        declare(channel, name + reason)
        channel.queue_bind(name + reason, name, arguments={"x-match": "all-with-x", "x-first-death-reason": reason})
    channel.basic_publish("", name, b"rejected")
    reject_one(channel, name)
    channel.basic_publish("", name, b"expired", pika.BasicProperties(expiration="1"))

    for reason in ("rejected", "expired"):
        eventually(lambda queue=name + reason: depth(channel, queue), 1)
        assert [body.decode() for _, body in drain(channel, name + reason)] == [reason]


def test_a_dead_letter_is_routed_by_its_cc_and_bcc_keys_and_shows_only_cc(broker, connect, name):
    channel, keys = connect(broker), [name, name + "cc", name + "bcc"]
    channel.exchange_declare(name, "direct")
    declare(channel, name, {"x-dead-letter-exchange": name})
    for key in keys:
        declare(channel, f"by-{key}")
        channel.queue_bind(f"by-{key}", name, key)
    channel.basic_publish("", name, b"", pika.BasicProperties(headers={"CC": keys[1:2], "BCC": keys[2:]}))
    reject_one(channel, name)

    eventually(lambda: [depth(channel, f"by-{key}") for key in keys], [1, 1, 1])
    [(properties, _)] = drain(channel, f"by-{keys[2]}")
    assert "BCC" not in properties.headers
    assert properties.headers["x-death"][0]["routing-keys"] == keys[:2]


def test_a_quorum_queue_can_be_declared_again_with_a_consumer_timeout_but_not_a_length(broker, connect, name):
    channel = connect(broker)
    declare(channel, name, QUORUM)
    declare(channel, name, QUORUM | {"x-consumer-timeout": 60_000})
    with pytest.raises(ChannelClosedByBroker, match="inequivalent arg 'x-max-length'"):
        declare(channel, name, QUORUM | {"x-max-length": 1})


def test_a_quorum_queue_has_two_priorities(broker, version_4, connect, name):
    channel = connect(broker)
    declare(channel, name, QUORUM)
    for priority in [0, 4, 1, 5, 9, 200, 6, 7]:
        channel.basic_publish("", name, str(priority), pika.BasicProperties(priority=priority))
    assert [int(body) for _, body in drain(channel, name)] == [5, 9, 0, 200, 6, 4, 7, 1]


def test_a_quorum_queues_active_consumer_gives_way_to_a_higher_one_once_it_has_settled(
    broker, version_4, connect, name
):
    channel, got = connect(broker), []
    declare(channel, name, QUORUM | {"x-single-active-consumer": True})

    def consume(priority):
        note = lambda _, method, __, body: got.append((priority, body, method.delivery_tag))  # noqa: E731
        channel.basic_consume(name, note, arguments={"x-priority": priority})

    def received():
        channel.connection.sleep(0.3)
        return [(priority, body) for priority, body, _ in got]

    consume(1)
    channel.basic_publish("", name, b"first")
    eventually(received, [(1, b"first")])
    consume(2)
    channel.basic_publish("", name, b"second")
    assert received() == [(1, b"first")]
    channel.basic_ack(got[0][2])
    eventually(received, [(1, b"first"), (2, b"second")])


def test_what_terraform_sets_is_read_back_as_it_was_set(broker, name):
    arguments = {"x-message-ttl": 5, "x-queue-type": "classic"}
    broker.must("PUT", f"vhosts/{name}", {"description": "The shop", "tags": "eu,live", "tracing": False})
    broker.must("PUT", f"vhost-limits/{name}/max-queues", {"value": 5})
    broker.must("PUT", f"queues/{name}/q", {"type": "", "durable": True, "arguments": arguments})

    shown = broker.must("GET", f"vhosts/{name}")
    assert [shown["description"], shown["tags"], shown["tracing"]] == ["The shop", ["eu", "live"], False]
    assert broker.must("GET", f"vhost-limits/{name}") == [{"vhost": name, "value": {"max-queues": 5}}]
    assert broker.must("GET", f"queues/{name}/q")["arguments"] == arguments
    assert broker.request("GET", f"topic-permissions/{name}/guest")[0] == 404
    assert broker.request("GET", f"queues/{name}/absent") == (404, {"error": "Object Not Found", "reason": "Not Found"})


def test_a_virtual_hosts_limits_refuse_a_queue_and_a_connection(broker, connect, name):
    broker.must("PUT", f"vhosts/{name}")
    for limit in ("max-queues", "max-connections"):
        broker.must("PUT", f"vhost-limits/{name}/{limit}", {"value": 1})
    channel = connect(broker, name)
    declare(channel, "first")

    with pytest.raises(ChannelClosedByBroker, match=rf"406.*queue limit in vhost .{name}. \(1\) is reached"):
        declare(channel, "second")
    with pytest.raises(ProbableAccessDeniedError, match=r"530.*connection limit \(1\) is reached"):
        connect(broker, name)


def test_the_management_tag_shows_a_user_the_queues_of_its_own_virtual_hosts(broker, name):
    broker.must("PUT", "users/guest", {"password": "guest", "tags": "administrator"})
    for user, tags in [(name, "team-a,management"), (name + "plain", "")]:
        broker.must("PUT", f"vhosts/{user}")
        broker.must("PUT", f"queues/{user}/q", {"durable": True})
        broker.must("PUT", f"users/{user}", {"password": user, "tags": tags})
        broker.must("PUT", f"permissions/{user}/{user}", EVERYTHING)

    assert broker.must("GET", f"users/{name}")["tags"] == ["team-a", "management"]
    assert broker.request("GET", "queues?columns=name,vhost", user=name) == (200, [{"name": "q", "vhost": name}])
    # RabbitMQ refuses with 401, and triq with 403.
    for user, path in [(name, f"queues/{name}plain"), (name, "users"), (name + "plain", "queues")]:
        assert broker.request("GET", path, user=user)[0] in (401, 403)


@pytest.mark.parametrize("check", ["health/checks/alarms", "health/checks/local-alarms", "health/checks/virtual-hosts"])
def test_a_health_check_passes(broker, check):
    assert broker.request("GET", check) == (200, {"status": "ok"})


def test_nodes_and_consumers_have_the_fields_that_tools_insist_on(broker, connect, name):
    node = {"uptime": int, "run_queue": int, "processors": int, "os_pid": str, "fd_total": int, "proc_total": int}
    node |= {"mem_limit": int, "disk_free_limit": int, "rates_mode": str, "enabled_plugins": list, "running": bool}
    eventually(lambda: {key: type(broker.must("GET", "nodes")[0].get(key)) for key in node}, node)

    broker.must("PUT", f"vhosts/{name}")
    channel = connect(broker, name)
    declare(channel, "q", {"x-single-active-consumer": True})
    for tag in "ab":
        channel.basic_consume("q", print, consumer_tag=tag)

    def activity():
        consumers = broker.must("GET", f"consumers/{name}")
        return {it["consumer_tag"]: (it["active"], it["activity_status"]) for it in consumers}

    eventually(activity, {"a": (True, "single_active"), "b": (False, "waiting")})


def test_a_file_means_durable_unless_it_says_otherwise(broker, version_4, name):
    policy = {"name": "p", "pattern": "", "definition": {"max-length": 9, "queue-master-locator": "client-local"}}
    parts = {
        "queues": {"name": "q", "auto_delete": False, "arguments": {}},
        "exchanges": {"name": "x", "type": "topic", "auto_delete": False, "arguments": {}},
        "policies": policy | {"apply-to": "queues", "priority": 0},
    }
    broker.must("PUT", f"vhosts/{name}")
    broker.must("POST", "definitions", {section: [part | {"vhost": name}] for section, part in parts.items()})
    assert [broker.must("GET", path)["durable"] for path in (f"queues/{name}/q", f"exchanges/{name}/x")] == [True] * 2


def test_rabbitmqs_export_and_its_shovel_move_a_virtual_host_to_triq(rabbitmq, triq, connect, name):
    rabbitmq.must("PUT", f"vhosts/{name}")
    rabbitmq.must("PUT", f"vhost-limits/{name}/max-queues", {"value": 5})
    old = connect(rabbitmq, name)
    old.exchange_declare("orders", "topic", durable=True)
    declare(old, "jobs", QUORUM | {"x-max-length": 1000})
    old.queue_bind("jobs", "orders", "eu.*")
    for number in range(100):
        old.basic_publish("orders", "eu.new", str(number), pika.BasicProperties(headers={"n": number}))

    triq.must("POST", "definitions", rabbitmq.must("GET", "definitions"))
    ends = {"src-uri": f"amqp:///{name}", "dest-uri": f"amqp://{HOST}:{triq.amqp}/{name}"}
    shovel = ends | {"src-queue": "jobs", "dest-queue": "jobs", "src-delete-after": "queue-length"}
    rabbitmq.must("PUT", f"parameters/shovel/{name}/jobs", {"value": shovel})

    new = connect(triq, name)
    eventually(lambda: depth(new, "jobs"), 100)
    new.basic_publish("orders", "eu.new", "100", pika.BasicProperties(headers={"n": 100}))
    assert [(it.headers["n"], int(body)) for it, body in drain(new, "jobs")] == [(n, n) for n in range(101)]
    assert triq.must("GET", f"vhost-limits/{name}") == rabbitmq.must("GET", f"vhost-limits/{name}")
