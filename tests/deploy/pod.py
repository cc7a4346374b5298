"""Runs a pod as a kubelet would: its arguments, variables, volumes and user, on a read-only root file system.

The image is this machine's /usr with the binary under test.
"""

import contextlib
import os
import re
import signal
from pathlib import Path

from support import eventually, request, run, server

POD_IP = "127.0.0.7"
UNITS = {"Mi": 20, "Gi": 30}


class Pod:
    def __init__(self, release, folder):
        self.release, self.folder = release, folder
        self.spec = release.admit(release.template())["spec"]
        [self.container] = self.spec["containers"]
        self.ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        self.log = folder / "log"

    def fill_volumes(self):
        group = self.spec["securityContext"]["fsGroup"]
        for volume in self.spec["volumes"]:
            path = self.folder / volume["name"]
            path.mkdir(exist_ok=True)
            os.chown(path, 0, group)
            path.chmod(0o2775)
            if source := volume.get("secret"):
                files = self.release.secret(source["secretName"])
            elif source := volume.get("configMap"):
                files = self.release.get("configmap", source["name"])["data"]
            else:
                continue
            if "items" in source:
                files = {item["path"]: files[item["key"]] for item in source["items"]}
            for name, text in files.items():
                (path / name).write_text(text)
                (path / name).chmod(source["defaultMode"])

    def command(self, container, words):
        assert container["securityContext"]["readOnlyRootFilesystem"]
        fields = {"status.podIP": POD_IP}
        variables = {
            it["name"]: it["value"] if "value" in it else fields[it["valueFrom"]["fieldRef"]["fieldPath"]]
            for it in container.get("env", [])
        }
        amount, unit = re.fullmatch(r"(\d+)(\w+)", container["resources"]["limits"]["memory"]).groups()
        (self.folder / "memory.max").write_text(f"{int(amount) << UNITS[unit]}\n")
        sandbox = ["bwrap", "--clearenv", "--proc", "/proc", "--dev", "/dev", "--chdir", "/"]
        for path in ["/usr", "/bin", "/lib", "/lib64"]:
            sandbox += ["--ro-bind-try", path, path]
        binds = [("--ro-bind", Path(os.environ["TRIQ_BIN"]).resolve(), "/triq")]
        binds.append(("--ro-bind", self.folder / "memory.max", "/sys/fs/cgroup/memory.max"))
        for mount in container["volumeMounts"]:
            kind = "--ro-bind" if mount.get("readOnly") else "--bind"
            binds.append((kind, self.folder / mount["name"], mount["mountPath"]))
        for kind, source, target in binds:
            for parent in reversed(Path(target).parents[:-1]):
                sandbox += ["--dir", parent]
            sandbox += [kind, source, target]
        for name, value in {"PATH": "/usr/bin:/bin", **variables}.items():
            sandbox += ["--setenv", name, value]
        user = self.spec["securityContext"]
        drop = ["setpriv", f"--reuid={user['runAsUser']}", f"--regid={user['runAsGroup']}"]
        drop += [f"--groups={user['fsGroup']}", "--no-new-privs", "--bounding-set=-all"]
        expanded = [re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], word) for word in words]
        return [*sandbox, "--remount-ro", "/", *drop, *expanded]

    def probe(self, kind):
        asked = self.container[kind]["httpGet"]
        return request(f"{asked['scheme'].lower()}://{POD_IP}:{self.ports[asked['port']]}{asked['path']}")[0]

    def http(self, path, user, method="GET", body=None):
        base = f"http://{POD_IP}:{self.ports['http']}" if "http" in self.ports else None
        return request(
            (base or f"https://{POD_IP}:{self.ports['http-tls']}") + path, self.release.login(user), method, body
        )

    def metric(self, series):
        return float(re.search(rf"^{re.escape(series)} (.+)$", self.http("/metrics", "monitor")[1], re.M)[1])

    @contextlib.contextmanager
    def running(self):
        """Ends with a clean stop within the grace period."""
        self.fill_volumes()
        for container in self.spec.get("initContainers", []):
            run(*self.command(container, container["command"]), timeout=30)
        with server(self.log, *self.command(self.container, ["/triq", *self.container["args"]])) as sandbox:

            def answers(kind):
                assert sandbox.poll() is None, self.log.read_text()
                return self.probe(kind) == 200

            for kind in ["startupProbe", "readinessProbe", "livenessProbe"]:
                eventually(lambda kind=kind: answers(kind))
            yield self
            os.kill(int(Path(f"/proc/{sandbox.pid}/task/{sandbox.pid}/children").read_text()), signal.SIGTERM)
            assert sandbox.wait(self.spec["terminationGracePeriodSeconds"]) == 0, self.log.read_text()
