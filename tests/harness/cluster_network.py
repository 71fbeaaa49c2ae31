"""kube-proxy and CoreDNS, inside the real node's namespaces."""

import psutil

from harness.kubernetes import BIN, BRIDGE, REAL_NODE, ROOT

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
    (path := kubernetes.folder / "Corefile").write_text(
        f"""cluster.local {{
            bind {BRIDGE}
            kubernetes cluster.local {{
                kubeconfig {kubernetes.kubeconfig} bed
            }}
        }}"""
    )
    kubernetes.start("coredns", *_inside(kubernetes), COREDNS, "-conf", path)


def _inside(kubernetes):
    """With its mounts, where the kernel's settings are read-only."""
    first = psutil.Process(kubernetes.processes["node"].pid).children()[0]
    return "nsenter", f"--target={first.pid}", "--net", "--mount", "--pid"
