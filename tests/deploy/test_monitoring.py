"""The alerts, the Grafana dashboard, and the files that have Prometheus use them."""

import json
import os
import re

from pod import Pod
from support import CHART, ROOT, run

SELECTOR = re.compile(r"(\w+)\{([^}]*)\}")
# Prometheus adds these itself.
OF_THE_TARGET = {"job", "namespace", "instance"}


def check_rules(groups, folder):
    (folder / "rules.json").write_text(json.dumps({"groups": groups}))
    run("promtool", "check", "rules", folder / "rules.json")


def test_the_alerts_fire_when_they_should():
    run("promtool", "test", "rules", ROOT / "tests/deploy/alerts.yaml")


def test_every_series_and_label_that_an_alert_or_a_panel_names_exists(release, tmp_path):
    release.install(**{part: {"enabled": True} for part in ["serviceMonitor", "prometheusRule", "grafanaDashboard"]})
    groups = release.get("prometheusrule", "triq")["spec"]["groups"]
    check_rules(groups, tmp_path)
    alerts = [rule["expr"] for group in groups for rule in group["rules"]]
    assert all(
        f'namespace="{release.namespace}", job="triq"' in labels for _, labels in SELECTOR.findall(" ".join(alerts))
    )
    dashboard = json.loads(release.get("configmap", "triq-dashboard")["data"]["triq.json"])
    panels = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
    records = [{"record": f"p{at}", "expr": it.replace("$__rate_interval", "1m")} for at, it in enumerate(panels)]
    check_rules([{"name": "panels", "rules": records}], tmp_path)

    monitor = release.get("servicemonitor", "triq")["spec"]
    selector = ",".join(f"{name}={value}" for name, value in monitor["selector"]["matchLabels"].items())
    [service], [endpoint] = release.get("services", "-l", selector)["items"], monitor["endpoints"]
    assert endpoint["port"] in [port["name"] for port in service["spec"]["ports"]]
    login = tuple(
        release.secret(it["name"])[it["key"]] for it in map(endpoint["basicAuth"].get, ["username", "password"])
    )
    assert login == release.login("monitor")

    with Pod(release, tmp_path).running() as pod:
        pod.http("/api/queues/%2F/q", "admin", "PUT", {"durable": True})
        pod.http("/api/v5/publish", "admin", "POST", {"topic": "$queue/q", "payload": "m"})
        pod.http("/api/v5/streams", "admin", "POST", {"name": "s", "topic_filter": None})
        pod.http("/api/v5/stream/s/groups", "admin", "POST", {"name": "g", "from": "first"})
        page = pod.http("/metrics", "monitor")[1]
    known = {"up": set()}
    for name, labels in re.findall(r"^(\w+)(\{.*\})? ", page, re.M):
        known.setdefault(name, set()).update(re.findall(r'(\w+)="', labels))
    queries = [variable["query"] for variable in dashboard["templating"]["list"] if variable["type"] == "query"]
    assert len(alerts) >= 4 and len(panels) >= 20
    for expression in alerts + panels + queries:
        names = set(re.findall(r"\b(?:triq|process)_\w+|\bup\b", expression))
        assert names and names <= known.keys(), expression
        labels = re.findall(r"(\w+)(?:=|!~|=~)\"", expression)
        labels += [label for listed in re.findall(r"by \(([^)]*)\)", expression) for label in listed.split(", ")]
        assert set(labels) <= OF_THE_TARGET.union(*(known[name] for name in names)), expression


def test_the_compose_file_is_whole(tmp_path):
    folder = ROOT / "deploy/compose"
    variables = {**os.environ, "TRIQ_ADMIN_PASSWORD": "a", "TRIQ_MONITOR_PASSWORD": "m"}
    services = json.loads(run("docker-compose", "config", "--format", "json", cwd=folder, env=variables))["services"]
    mounts = [mount for service in services.values() for mount in service["volumes"] if mount["type"] == "bind"]
    assert all(os.path.isfile(mount["source"]) for mount in mounts)
    assert services["fdb"]["environment"]["FDB_CLUSTER_FILE_CONTENTS"] == (folder / "fdb.cluster").read_text().strip()
    versions = [ROOT / "deploy/Dockerfile", ROOT / "deploy/kubernetes/foundationdb-cluster.yaml"]
    assert all(services["fdb"]["image"].split(":")[1] in path.read_text() for path in versions)

    prometheus = (folder / "prometheus.yaml").read_text()
    nodes = [name for name, service in services.items() if "build" in service]
    assert re.findall(r'"([\w-]+):18083"', prometheus) == nodes and len(nodes) == 3
    run("promtool", "check", "config", "--syntax-only", folder / "prometheus.yaml")
    run(
        os.path.abspath(os.environ["TRIQ_BIN"]),
        "config",
        "check",
        ROOT / "deploy/container.conf",
        env=services[nodes[0]]["environment"],
    )


def test_the_chart_has_the_binarys_version():
    version = run(os.environ["TRIQ_BIN"], "--version").split()[1]
    assert f"appVersion: {version}\n" in (CHART / "Chart.yaml").read_text()
