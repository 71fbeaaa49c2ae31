"""kube-proxy, CoreDNS and a second real node, all within the real nodes' namespaces."""

import copy
import json
import shutil
import subprocess
from contextlib import contextmanager

import psutil

from harness.installation import H100, POOL_LABEL
from harness.kubernetes import BIN, BRIDGE, GPU, NODE_SCRIPT, REAL_NODE, ROOT
from tidelane.host.listening import free_port

SECOND_NODE = "127.0.0.2"
COREDNS = ROOT / ".testbeds/coredns/bin/coredns"


def start_kube_proxy(kubernetes):
    """Cluster IPs are on loopback here, so a Service is called at one of its `externalIPs`."""
    # The limits of connection tracking belong to the whole machine.
    kept = ("max-per-core=0", "tcp-timeout-established=0", "tcp-timeout-close-wait=0")
    kubernetes.start(
        "kube-proxy",
        *_inside(kubernetes),
        BIN / "kube-proxy",
        f"--kubeconfig={kubernetes.kubeconfig}",
        f"--hostname-override={REAL_NODE}",
        "--proxy-mode=nftables",
        "--oom-score-adj=0",
        *(f"--conntrack-{setting}" for setting in kept),
    )


def start_dns(kubernetes):
    """It answers only for the cluster, and forwards nothing."""
    slices = ("--controllers=endpointslice", "--secure-port=0", "--leader-elect=false")
    flex = f"--flex-volume-plugin-dir={kubernetes.folder}/flex"
    manager = (BIN / "kube-controller-manager", f"--kubeconfig={kubernetes.kubeconfig}", flex)
    kubernetes.start("endpoint-slices", *manager, *slices)
    (path := kubernetes.folder / "Corefile").write_text(
        f"""cluster.local {{
            bind {BRIDGE}
            kubernetes cluster.local {{
                kubeconfig {kubernetes.kubeconfig} bed
            }}
        }}"""
    )
    kubernetes.start("coredns", *_inside(kubernetes), COREDNS, "-conf", path)


@contextmanager
def second_node(site, gpus):
    """One more kubelet with its agent. A cable joins its pods' bridge to that of the first."""
    kubernetes, path = site.kubernetes, f"/api/v1/nodes/{SECOND_NODE}"
    node = copy.copy(kubernetes)
    node.folder, node.processes = kubernetes.folder / "2", {}
    node.folder.mkdir()
    for name in ("ca.crt", "container.json"):
        shutil.copy(kubernetes.folder / name, node.folder)
    shutil.copy(kubernetes.kubeconfig, node.folder / "kubelet.kubeconfig")
    try:
        node.start("to-api", *node._socket_to_port(node.port))
        node.start("node", NODE_SCRIPT, "run", node.folder, BIN, node.port, free_port(), 2)
        node._await("node", lambda: "KubeletReady" in json.dumps(node.request("GET", path)))
        cable = ("add", "cable", "type", "veth", "peer", "cable", "netns", str(_first_pid(node)))
        subprocess.run([*kubernetes.on_node, "ip", "link", *cable], check=True)
        for end in (kubernetes, node):
            plug = ("ip", "link", "set", "cable", "master", "pods", "up")
            subprocess.run([*end.on_node, *plug], check=True)
        room = {key: {GPU: str(gpus)} for key in ("capacity", "allocatable")}
        node.request("PATCH", f"{path}/status", {"status": room})
        node.request("PATCH", path, {"metadata": {"labels": {POOL_LABEL: site.name, **H100}}})
        node.let_node_reach(int(site.live.access["url"].rpartition(":")[2]))
        logs = f"--pod-logs={node.folder}/log/pods"
        site.start_agent(SECOND_NODE, gpus, logs, inside=node.on_node)
        yield
        site.live.kill(SECOND_NODE)
        node.request("DELETE", path)
    finally:
        node.close()


def _first_pid(kubernetes):
    return psutil.Process(kubernetes.processes["node"].pid).children()[0].pid


def _inside(kubernetes):
    """With its mounts, where the kernel's settings are read-only."""
    return "nsenter", f"--target={_first_pid(kubernetes)}", "--net", "--mount", "--pid"
