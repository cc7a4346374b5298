"""A release of the chart, in a namespace of its own that enforces the restricted Pod Security level."""

import base64
import json

from support import CHART, run


class Release:
    def __init__(self, namespace):
        self.namespace = namespace
        run("kubectl", "create", "namespace", namespace)
        run("kubectl", "label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")

    def kubectl(self, *words, stdin=None):
        return run("kubectl", "-n", self.namespace, *words, stdin=stdin)

    def helm(self, *words, stdin=None):
        return run("helm", "-n", self.namespace, *words, stdin=stdin)

    def install(self, **values):
        self.helm("upgrade", "--install", "triq", CHART, "-f", "-", stdin=json.dumps(values))
        return self

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "-o", "json"))

    def secret(self, name):
        return {key: base64.b64decode(value).decode() for key, value in self.get("secret", name)["data"].items()}

    def login(self, user):
        secret = self.secret(f"triq-{user}")
        return secret["username"], secret["password"]

    def template(self):
        """The pod that the workload's controller would ask for."""
        [workload] = self.get("statefulsets,deployments")["items"]
        template = workload["spec"]["template"]
        for claim in workload["spec"].get("volumeClaimTemplates", []):
            name = claim["metadata"]["name"]
            template["spec"]["volumes"].append({"name": name, "persistentVolumeClaim": {"claimName": name}})
        return template

    def admit(self, template):
        """The pod as the API server takes it. Pod Security refuses only pods, and not the workloads that hold them."""
        pod = {**template, "apiVersion": "v1", "kind": "Pod"}
        pod["metadata"] = {**template.get("metadata", {}), "name": "triq-0"}
        return json.loads(self.kubectl("create", "--dry-run=server", "-o", "json", "-f", "-", stdin=json.dumps(pod)))
