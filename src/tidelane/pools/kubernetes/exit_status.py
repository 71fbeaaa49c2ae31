"""How pods ended, in the terms of an agent."""

from collections.abc import Sequence

from tidelane.agent.runtime import Ending
from tidelane.pools.kubernetes.client.objects import Pod

_FATAL_REASONS = ("ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")


def launch_fault(pod: Pod) -> str:
    """The kubelet would try for ever, and keep the GPUs meanwhile."""
    waits = (status.state.waiting for status in pod.status.container_statuses)
    return next((w.message or w.reason for w in waits if w and w.reason in _FATAL_REASONS), "")


def ending_of(pods: Sequence[Pod], stopped: bool) -> Ending:
    """That of the first pod to fail by itself, since the others were evicted for it."""
    if not pods:
        return Ending(stopped=stopped, fault="" if stopped else "its pod was deleted")
    if not (failed := [pod for pod in pods if pod.status.phase != "Succeeded"]):
        # Exiting with 0 at a SIGTERM is not finishing the work.
        return Ending(0, stopped=stopped and any(pod.terminating for pod in pods))
    pod = min(failed, key=lambda pod: pod.terminating)
    statuses = (*pod.status.init_container_statuses, *pod.status.container_statuses)
    ends = (status.state.terminated for status in statuses)
    end = next((end for end in ends if end and end.exit_code), None)
    if stopped:
        return Ending(end.exit_code if end else None, stopped=True)
    if not pod.finished:
        return Ending(fault=f"its pod {pod.name} was deleted")
    if end is None:
        return Ending(launched=False, fault=pod.status.message or "the kubelet refused its pod")
    if end.reason == "StartError":
        return Ending(end.exit_code, launched=False, fault=end.message)
    fault = "it ran out of memory" if end.reason == "OOMKilled" else pod.status.message
    return Ending(end.exit_code, fault=fault)
