import itertools
import json
import os
import secrets
import socket

import pytest
from release import Release
from support import eventually, run, server

NAMESPACES = itertools.count()


def loose_definition(group, version, kind):
    """Stands for an operator's, and takes any content."""
    plural = kind.lower() + "s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": versions,
        },
    }


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == [], "use tests/deploy/run"


@pytest.fixture(scope="session")
def api_server(tmp_path_factory):
    """A real kube-apiserver on a real etcd. With TRIQ_CRDS, a folder, it has the operators' own definitions."""
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    run("openssl", "genrsa", "-out", folder / "accounts.key")
    (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
    cluster = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
    config = {
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    (folder / "config").touch(0o600)
    (folder / "config").write_text(json.dumps(config))
    os.environ.update(KUBECONFIG=str(folder / "config"), KUBECACHEDIR=str(folder / "cache"))
    flags = """--etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --endpoint-reconciler-type=none --cert-dir=. --token-auth-file=tokens --service-cluster-ip-range=10.0.0.0/16
        --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
        --service-account-issuer=test --authorization-mode=RBAC"""
    with (
        server(folder / "etcd.log", "etcd", "--unsafe-no-fsync", cwd=folder),
        server(folder / "apiserver.log", "kube-apiserver", *flags.split(), cwd=folder),
    ):
        eventually(lambda: run("kubectl", "get", "--raw", "/readyz") == "ok")
        if real := os.environ.get("TRIQ_CRDS"):
            run("kubectl", "create", "-f", real)
        else:
            kinds = [
                ("monitoring.coreos.com", "v1", "ServiceMonitor"),
                ("monitoring.coreos.com", "v1", "PrometheusRule"),
                ("apps.foundationdb.org", "v1beta2", "FoundationDBCluster"),
                ("keda.sh", "v1alpha1", "ScaledObject"),
                ("keda.sh", "v1alpha1", "TriggerAuthentication"),
            ]
            run("kubectl", "create", "-f", "-", stdin="".join(json.dumps(loose_definition(*kind)) for kind in kinds))
        eventually(lambda: run("kubectl", "wait", "--for=condition=Established", "crd", "--all"))
        yield


@pytest.fixture
def release(api_server):
    return Release(f"test-{next(NAMESPACES)}")
