"""A real Kubernetes control plane on loopback, with API-only nodes and one real kubelet.

`testbeds/kubernetes/install` fetches the programs. The real node needs root.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import trustme

from harness.kubernetes_calls import NO_ANSWER, ApiError, Calls
from harness.live import until
from tidelane.host.listening import free_port

ROOT = Path(__file__).parents[2]
BIN = ROOT / ".testbeds/kubernetes/bin"
NODE_SCRIPT = ROOT / "testbeds/kubernetes/node"
REAL_NODE = "127.0.0.1"
BRIDGE = "10.88.0.1"
"""The real node's address, to its pods."""
BUSYBOX = "localhost/busybox:test"
"""On the real node, it also has this machine's Python and the working tree's Tidelane."""
GPU = "nvidia.com/gpu"

_USERS = {
    "admin": ("admin", "system:masters"),
    "scheduler": ("system:kube-scheduler", "none"),
    "kubelet": (f"system:node:{REAL_NODE}", "system:nodes"),
}
# Without the node life cycle controller, which would taint API-only nodes and evict their pods.
_CONTROLLERS = "deployment,replicaset,job,disruption,garbagecollector"


class Kubernetes:
    """Entering starts etcd and the API server. The other parts start on request."""

    def __init__(self, service_accounts=False, thrifty=False):
        """With `service_accounts` pods get their tokens, which takes more controllers.

        A `thrifty` cluster spares the disk and the CPU in ways that a benchmark must not.
        """
        assert (BIN / "kube-apiserver").exists(), "run testbeds/kubernetes/install first"
        self.folder = Path(tempfile.mkdtemp(prefix="k8s-"))  # Short, as sockets live in it.
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.processes = {}
        self._commands = {}
        self._service_accounts = service_accounts
        savings = {"ETCD_UNSAFE_NO_FSYNC": "true", "GOGC": "400", "GOMEMLIMIT": "700MiB"}
        self._savings = savings if thrifty else {}
        self._tokens = {name: secrets.token_hex(16) for name in _USERS}
        self._write_credentials()

    def __enter__(self):
        try:
            self._start_control_plane()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def run(self, program, *arguments, input=None, check=True):
        """Run `kubectl`, `helm` or `etcdctl` as the admin."""
        done = subprocess.run(
            [BIN / program, *map(str, arguments)],
            env={"HOME": str(self.folder), "KUBECONFIG": str(self.kubeconfig), **self._savings},
            input=input,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        assert not (check and done.returncode), done.stderr
        return done

    def apply(self, manifests, *flags, check=True):
        return self.run("kubectl", "apply", "-f-", *flags, input=manifests, check=check)

    def add_namespace(self, name, labels=None):
        metadata = {"name": name, "labels": labels or {}}
        self.request("POST", "/api/v1/namespaces", {"metadata": metadata})

    def add_node(self, name, gpus=8, labels=None, taints=()):
        """A node that exists only in the API: pods bind to it, and nothing runs them."""
        room = {"cpu": "64", "memory": "512Gi", "pods": "110", GPU: str(gpus)}
        labels = {"kubernetes.io/hostname": name, **(labels or {})}
        ready = [{"type": "Ready", "status": "True"}]
        node = {
            "metadata": {"name": name, "labels": labels},
            "spec": {"taints": list(taints)},
            "status": {"capacity": room, "allocatable": room, "conditions": ready},
        }
        self.request("POST", "/api/v1/nodes", node)

    def pods(self, namespace=None, selector=""):
        scope = f"/namespaces/{namespace}" if namespace else ""
        return self.request("GET", f"/api/v1{scope}/pods?labelSelector={selector}")["items"]

    def write_kubeconfig(self, name, token, url=None):
        cluster = {"server": url or self.url, "certificate-authority": str(self.folder / "ca.crt")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "bed", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "bed", "context": {"cluster": "bed", "user": name}}],
            "current-context": "bed",
        }
        (path := self.folder / f"{name}.kubeconfig").write_text(json.dumps(config))
        return path

    def token(self, namespace, account, **spec):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.request("POST", path, {"spec": spec})["status"]["token"]

    def ensure_started(self, part):
        """`scheduler` or `controllers`."""
        if part not in self.processes:
            getattr(self, f"start_{part}")()

    def start_scheduler(self, **settings):
        """kube-scheduler at its fastest: no rate limit to speak of, and preemption in line."""
        path = self.write_kubeconfig("scheduler", self._tokens["scheduler"])
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(path), "qps": 5000, "burst": 5000},
            "leaderElection": {"leaderElect": False},
            **settings,
        }
        (self.folder / "scheduler.json").write_text(json.dumps(config))
        self.start(
            "scheduler",
            BIN / "kube-scheduler",
            f"--config={self.folder}/scheduler.json",
            "--secure-port=0",
            "--feature-gates=SchedulerAsyncPreemption=false",
        )

    def start_controllers(self, *more):
        self.start(
            "controllers",
            BIN / "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            f"--controllers={','.join([_CONTROLLERS, *more])}",
            f"--root-ca-file={self.folder}/ca.crt",
            "--kube-api-qps=200",
            f"--flex-volume-plugin-dir={self.folder}/flex",
            "--secure-port=0",
            "--leader-elect=false",
        )

    def start_node(self, gpus, labels=None, device_nodes=False):
        """The real kubelet. Its GPUs are only a count, or else stand-in `device_nodes`."""
        self.write_kubeconfig("kubelet", self._tokens["kubelet"])
        kubelet_port = free_port()
        self.start(f"to-{self.port}", *self._socket_to_port(self.port))
        self.start(f"from-{kubelet_port}", *self._port_to_socket(kubelet_port))
        self._write_container_spec()
        self.start("node", NODE_SCRIPT, "run", self.folder, BIN, self.port, kubelet_port)
        path = f"/api/v1/nodes/{REAL_NODE}"
        self._await("node", lambda: "KubeletReady" in json.dumps(self.request("GET", path)))
        if device_nodes:
            plugin = (sys.executable, NODE_SCRIPT.with_name("gpu_plugin.py"))
            self.start("gpu-plugin", *plugin, self.kubelet_root, self.folder / "dev", gpus)
            self.await_resource("gpu-plugin", GPU)
        else:
            room = {key: {GPU: str(gpus)} for key in ("capacity", "allocatable")}
            self.request("PATCH", f"{path}/status", {"status": room})
        self.request("PATCH", path, {"metadata": {"labels": labels or {}}})

    def await_resource(self, plugin, resource):
        path = f"/api/v1/nodes/{REAL_NODE}"
        self._await(
            plugin, lambda: int(self.request("GET", path)["status"]["allocatable"].get(resource, 0))
        )

    @property
    def kubelet_root(self):
        return self.folder / "lib/kubelet"

    @property
    def on_node(self):
        """The words that run a command in the real node's network."""
        first = psutil.Process(self.processes["node"].pid).children()[0]
        return ["nsenter", f"--net=/proc/{first.pid}/ns/net"]

    def let_node_reach(self, port):
        self.start(f"to-{port}", *self._socket_to_port(port))
        self.start(f"from-{port}", *self.on_node, *self._port_to_socket(port))

    def reach_node_at(self, port, address="127.0.0.1", target=None):
        """What comes to this port here goes to the same one there, or to a pod's `IP:PORT`."""
        self.start(f"to-{port}", *self.on_node, *self._socket_to_port(port, target))
        self.start(f"from-{port}", *self._port_to_socket(port, address))

    def start(self, name, *command):
        """Start a part, or start one again as it was."""
        command = self._commands[name] = command or self._commands[name]
        with (self.folder / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | self._savings,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def kill(self, name):
        process = self.processes.pop(name)
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children():
                child.kill()
        process.kill()
        process.wait()

    def restart_apiserver(self):
        """The scheduler restarts too, or it would take half a minute to come back."""
        self.kill("apiserver")
        self.kill("scheduler")
        self.start("apiserver")
        self._await("apiserver", lambda: self.request("GET", "/readyz"))
        self.start("scheduler")

    def close(self):
        for name in reversed(list(self.processes)):
            self.kill(name)
        subprocess.run([NODE_SCRIPT, "clean", self.folder], check=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _write_credentials(self):
        self.authority = trustme.CA()
        self.authority.cert_pem.write_to_path(self.folder / "ca.crt")
        certificate = self.authority.issue_cert("127.0.0.1", BRIDGE, common_name="apiserver")
        certificate.cert_chain_pems[0].write_to_path(self.folder / "tls.crt")
        certificate.private_key_pem.write_to_path(self.folder / "tls.key")
        lines = (f"{self._tokens[k]},{user},{k},{group}\n" for k, (user, group) in _USERS.items())
        (self.folder / "tokens.csv").write_text("".join(lines))
        self.kubeconfig = self.write_kubeconfig("admin", self._tokens["admin"])
        calls = Calls(self.port, self.folder / "ca.crt", self._tokens["admin"])
        self.request, self.follow = calls.request, calls.follow

    def _write_container_spec(self):
        """No image can be pulled, so containers borrow what they need to run Tidelane."""
        spec = json.loads(subprocess.check_output(["ctr", "oci", "spec"]))
        # These two get places of their own, or a pod's /tmp would hide a checkout below it.
        moved = {"/opt/venv": sys.prefix, "/opt/src": str(ROOT / "src")}
        if (released := self.folder / "released/src").exists():
            moved["/opt/released"] = str(released)
        for inside, path in ({"/usr": "/usr", sys.base_prefix: sys.base_prefix} | moved).items():
            bound = {"source": path, "destination": inside, "options": ["rbind", "ro"]}
            spec["mounts"].append({"type": "bind", **bound})
        (self.folder / "container.json").write_text(json.dumps(spec))

    def _start_control_plane(self):
        folder = self.folder
        client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self.start(
            "etcd",
            BIN / "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={client}",
            f"--advertise-client-urls={client}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._await("etcd", lambda: direct.open(f"{client}/health", timeout=5).read())
        # Move etcd past version 1, so that a watch from there has always expired.
        self.run("etcdctl", f"--endpoints={client}", "put", "begun", "yes")
        self.start(
            "apiserver",
            BIN / "kube-apiserver",
            f"--etcd-servers={client}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            "--endpoint-reconciler-type=none",  # It refuses a loopback address.
            f"--service-cluster-ip-range=127.{self.port >> 8}.{self.port & 255}.0/24",
            f"--tls-cert-file={folder}/tls.crt",
            f"--tls-private-key-file={folder}/tls.key",
            f"--token-auth-file={folder}/tokens.csv",
            "--authorization-mode=Node,RBAC",
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={folder}/tls.key",
            f"--service-account-signing-key-file={folder}/tls.key",
            "--kubelet-preferred-address-types=InternalIP",
            f"--kubelet-client-certificate={folder}/tls.crt",
            f"--kubelet-client-key={folder}/tls.key",
            # Nothing here would lift a new node's not-ready taint.
            "--disable-admission-plugins=TaintNodesByCondition",
            *([] if self._service_accounts else ["--disable-admission-plugins=ServiceAccount"]),
        )
        self._await("apiserver", lambda: self.request("GET", "/readyz"))
        self._await("apiserver", lambda: self.request("GET", "/api/v1/namespaces/default"))

    def _await(self, name, ready):
        def answers():
            assert self.processes[name].poll() is None, (self.folder / f"{name}.log").read_text()
            with suppress(ApiError, *NO_ANSWER):
                return ready()

        until(answers, within=120)

    def _socket_to_port(self, port, target=None):
        socket = f"UNIX-LISTEN:{self.folder}/{port}.sock,fork,unlink-early"
        return "socat", socket, f"TCP:{target or f'127.0.0.1:{port}'},nodelay"

    def _port_to_socket(self, port, address="127.0.0.1"):
        listener = f"TCP-LISTEN:{port},bind={address},reuseaddr,fork,nodelay"
        return "socat", listener, f"UNIX:{self.folder}/{port}.sock"
