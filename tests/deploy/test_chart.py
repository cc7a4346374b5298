"""The chart on a real API server, and the binary as the chart runs it."""

import json
import re
import shutil
import socket
import ssl

import pytest
from pod import POD_IP, Pod
from support import CHART, ROOT, Failed, eventually, run, server

ON_FOUNDATIONDB = {"store": "foundationdb", "foundationdb": {"clusterName": "triq-fdb"}}
PEERS = [{"namespaceSelector": {"matchLabels": {"team": "a"}}}]
EVERYTHING = {
    "tls": {"secretName": "certificate", "clientCertificates": "optional", "clientCASecret": "devices"},
    "listeners": {"mqtt": {"proxyProtocol": True, "service": {"type": "LoadBalancer", "annotations": {"a": "b"}}}},
    "networkPolicy": {"clients": PEERS, "http": PEERS},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "prometheusRule": {"enabled": True},
    "grafanaDashboard": {"enabled": True},
    "image": {"pullSecrets": [{"name": "registry"}]},
    "podSecurityContext": {"runAsUser": None},
    "nodeSelector": {"disk": "fast"},
    "tolerations": [{"operator": "Exists"}],
    "extraEnv": [{"name": "TRIQ_LOG", "value": "debug"}],
    "extraVolumes": [{"name": "more", "secret": {"secretName": "more"}}],
    "extraVolumeMounts": [{"name": "more", "mountPath": "/more"}],
}
MESSAGE = {"topic": "$queue/jobs", "payload": "m"}


def fill_queue(pod):
    queue = {"name": "jobs", "topic_filter": None, "is_lastvalue": False}
    assert pod.http("/api/v5/queues", "admin", "POST", queue)[0] == 200
    assert [pod.http("/api/v5/publish", user, "POST", MESSAGE)[0] for user in ["admin", "monitor"]] == [200, 403]


def depth(pod):
    return json.loads(pod.http("/api/v5/queue/jobs", "monitor")[1])["depth"]


@pytest.mark.parametrize("more", [{}, EVERYTHING], ids=["defaults", "everything"])
@pytest.mark.parametrize("mode", [{}, {**ON_FOUNDATIONDB, "autoscaling": {"enabled": True}}], ids=["embedded", "fdb"])
def test_it_lints_and_is_accepted_where_restricted_is_enforced(release, mode, more):
    release.helm("lint", "--strict", CHART, "-f", "-", stdin=json.dumps({**mode, **more}))
    template = release.install(**mode, **more).template()
    pod = release.admit(template)
    [container] = pod["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}

    reached = set()
    for service in release.get("services")["items"]:
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        reached |= {port["targetPort"] for port in service["spec"]["ports"]}
    assert reached == ports.keys() - {"cluster"} >= {"mqtt", "websocket", "resp", "amqp", "http"}
    rules = release.get("networkpolicy", "triq")["spec"]["ingress"]
    is_limited = {port["port"]: "from" in rule for rule in rules for port in rule["ports"]}
    assert is_limited == {port: bool(more) or name == "cluster" for name, port in ports.items()}

    template["spec"]["containers"][0]["securityContext"]["allowPrivilegeEscalation"] = True
    with pytest.raises(Failed, match='violates PodSecurity "restricted'):
        release.admit(template)


@pytest.mark.parametrize(
    ("values", "why"),
    [
        ("replicas=2", "the embedded store has one replica"),
        ("autoscaling.enabled=true", "the embedded store has one replica"),
        ("store=foundationdb", "needs foundationdb.clusterName"),
        ("tls.only=true", "need tls.secretName"),
        ("tls.secretName=s,tls.clientCertificates=optional", "needs tls.clientCASecret"),
        ("tls.secretName=s,tls.clientCASecret=s,tls.clientCertificates=required", "needs tls.only"),
        ("tls.secretName=s,tls.only=true,serviceMonitor.enabled=true", "needs serviceMonitor.tlsConfig"),
        ("store=sqlite", "store"),
        ("replica=1", "replica"),
        ("listeners.mqtt.port=80", "port"),
    ],
)
def test_wrong_values_are_refused(values, why):
    with pytest.raises(Failed, match=why):
        run("helm", "template", CHART, "--set", values)


def test_the_time_to_drain_comes_on_top_of_the_wait_before_it(release):
    release.install(**ON_FOUNDATIONDB, preStopSeconds=60)
    assert release.template()["spec"]["terminationGracePeriodSeconds"] == 60 + 40


def test_an_embedded_pod_keeps_its_administrator_and_messages_through_an_upgrade(release, tmp_path):
    logins = [release.install().login(user) for user in ["admin", "monitor"]]
    assert logins[0][1] != logins[1][1]
    with Pod(release, tmp_path).running() as pod:
        fill_queue(pod)
        assert pod.metric("triq_memory_limit_bytes") == pytest.approx(0.7 * (1 << 30))
        for port in pod.ports.values():
            socket.create_connection((POD_IP, port)).close()
        assert len(re.findall("listening for", pod.log.read_text())) == len(pod.ports)
    before = release.template()["metadata"]["annotations"]

    # A copy of the stopped folder is a backup.
    (tmp_path / "restored").mkdir()
    run("cp", "-a", tmp_path / "data", tmp_path / "restored")
    streams = {"max_stream_count": 1_000_000, "auto_create": {"regular": {"key_expression": "message.topic"}}}
    config = {"limits": {"free_disk": "1000TB"}, "mq": {"max_queue_count": 2_000_000}, "streams": streams}
    release.install(config=config | {"resp": {"keep_acknowledged": True}})
    assert release.template()["metadata"]["annotations"] != before
    with Pod(release, tmp_path / "restored").running() as pod:
        eventually(lambda: pod.metric('triq_alarm{resource="disk"}') == 1)
        assert (pod.probe("readinessProbe"), depth(pod)) == (200, 1)
        assert pod.http("/api/v5/publish", "admin", "POST", MESSAGE)[0] == 503
        assert pod.http("/api/queues/%2F/jobs/get", "admin", "POST", {"ackmode": "ack_requeue_false"})[0] == 200
        assert depth(pod) == 0
        assert '"key_expression":"message.topic"' in pod.http("/api/v5/streams/config", "monitor")[1]

    release.helm("uninstall", "triq")
    assert [release.install().login(user) for user in ["admin", "monitor"]] == logins


def test_a_pod_has_its_sources_of_sign_ins_with_their_secrets(release, tmp_path):
    release.kubectl("create", "secret", "generic", "issuer", "--from-literal=jwt=a secret")
    tokens = {"mechanism": "jwt", "secret": "file:///run/triq/sign-in/jwt", "verify_claims": {"sub": "${username}"}}
    authorizer = {"type": "http", "url": "http://127.0.0.1:1/acl?topic=${topic}&action=${action}", "pool_size": 4}
    release.install(
        signIn={"authentication": [tokens], "authorization": {"sources": [authorizer]}, "secretName": "issuer"}
    )

    with Pod(release, tmp_path).running() as pod:
        sources = json.loads(pod.http("/api/v5/sign_in_sources", "admin")[1])["sources"]
        assert {source["mechanism"]: source["problem"] for source in sources} == {"http authoriser": None, "jwt": None}


def test_a_pod_with_only_tls_is_probed_and_signs_clients_in_by_certificate(release, tmp_path):
    key, certificate = tmp_path / "tls.key", tmp_path / "tls.crt"
    names = ["-subj", "/CN=admin", "-addext", f"subjectAltName=IP:{POD_IP}", "-addext", "basicConstraints=CA:FALSE"]
    run("openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", key, "-out", certificate, *names)
    release.kubectl("create", "secret", "tls", "certificate", "--key", key, "--cert", certificate)
    files = [f"--from-file=ca.crt={certificate}", f"--from-file=ca.key={key}"]
    release.kubectl("create", "secret", "generic", "devices", *files)
    release.install(tls={**EVERYTHING["tls"], "only": True, "clientCertificates": "required"})

    with Pod(release, tmp_path).running() as pod:
        assert [path.name for path in (tmp_path / "client-ca").iterdir()] == ["ca.crt"]
        listeners = re.findall(r"listening for (\S+)", pod.log.read_text())
        assert len(listeners) == 5 and all(name.endswith("-tls") for name in listeners)
        context = ssl.create_default_context(cafile=certificate)
        context.load_cert_chain(certificate, key)
        with context.wrap_socket(
            socket.create_connection((POD_IP, pod.ports["resp-tls"])), server_hostname=POD_IP
        ) as resp:
            resp.sendall(b"MQ CREATE jobs\r\n")
            assert resp.recv(100) == b"+OK\r\n"


@pytest.mark.skipif(not shutil.which("fdbserver"), reason="NOT RUN: there is no fdbserver on PATH")
def test_pods_on_foundationdb_are_interchangeable_and_unready_without_it(release, tmp_path):
    (tmp_path / "fdb.cluster").write_text("triq:test@127.0.0.1:4500")
    release.kubectl("create", "configmap", "triq-fdb-config", f"--from-file=cluster-file={tmp_path}/fdb.cluster")
    release.install(**ON_FOUNDATIONDB)
    assert release.get("deployment", "triq")["spec"]["replicas"] == 3
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir(), second.mkdir()

    with server(tmp_path / "log", "fdbserver", "-C", "fdb.cluster", "-p", "127.0.0.1:4500", cwd=tmp_path) as store:
        run("fdbcli", "-C", "fdb.cluster", "--timeout", "60", "--exec", "configure new single ssd", cwd=tmp_path)
        with Pod(release, first).running() as pod:
            fill_queue(pod)
            run(*pod.command(pod.container, ["test", "-w", "/var/lib/triq/fdb.cluster", "-a", "-w", "/var/lib/triq"]))
        with Pod(release, second).running() as pod:
            assert depth(pod) == 1
            store.kill()
            eventually(lambda: pod.probe("readinessProbe") == 503)
            assert (pod.probe("livenessProbe"), pod.metric("triq_store_reachable")) == (200, 0)


def test_the_samples_are_accepted_and_keda_reads_ready_plus_unacknowledged(release, tmp_path):
    release.install().kubectl("apply", "--validate=strict", "-f", ROOT / "deploy/kubernetes")
    store = release.get("foundationdbcluster", "triq-fdb")["spec"]["processes"]["general"]["podTemplate"]
    for container in store["spec"]["containers"]:
        container["image"] = "from-the-operator"
    release.admit(store)

    [trigger] = release.get("scaledobject", "worker")["spec"]["triggers"]
    for wanted in release.get("triggerauthentication", trigger["authenticationRef"]["name"])["spec"]["secretTargetRef"]:
        assert wanted["name"] == "triq-monitor" and release.secret(wanted["name"])[wanted["key"]]
    service, port = re.fullmatch(r"http://([^.]+)\..*:(\d+)", trigger["metadata"]["host"]).groups()
    assert release.get("service", service)["spec"]["ports"][0]["port"] == int(port)
    with Pod(release, tmp_path).running() as pod, socket.create_connection((POD_IP, pod.ports["resp"])) as resp:
        fill_queue(pod)
        resp.sendall(f"AUTH {' '.join(release.login('admin'))}\nMQ PUSH jobs payload m\nMQ POP jobs\n".encode())
        path = f"/api/queues/%2F/{trigger['metadata']['queueName']}"
        eventually(lambda: json.loads(pod.http(path, "monitor")[1])["messages_unacknowledged"] == 1)
        assert json.loads(pod.http(path, "monitor")[1])["messages"] == 2
