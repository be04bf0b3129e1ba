"""Nodes as their kubelets would register them, and the scheduler's choice among them."""

from collections import Counter

from backends.kubernetes.amounts import read_amounts

SMALL, GPU, BIG = "c-small", "g-l4", "h-h100"
TYPE_LABEL = "node.kubernetes.io/instance-type"
NVIDIA = "nvidia.com/gpu"

_KINDS = {  # CPUs, GiB, GPUs, and their labels.
    SMALL: (32, 128, 0, {}),
    GPU: (8, 32, 1, {"product": "NVIDIA-L4", "memory": "23034", "compute.major": "8", "compute.minor": "9"}),
    BIG: (192, 2000, 8, {"product": "NVIDIA-H100-80GB-HBM3", "memory": "81559"}),
}


def node(name, kind, address, *, labels=None, allocatable=None, is_ready=True, **spec):
    """A label of None is left out."""
    cpus, gib, gpus, card = _KINDS[kind]
    usual = {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64", TYPE_LABEL: kind}
    labels = usual | {f"{NVIDIA}.{key}": value for key, value in card.items()} | (labels or {})
    amounts = {
        "cpu": f"{cpus}",
        "memory": f"{gib}Gi",
        "ephemeral-storage": "4Ti",
        "pods": "110",
        NVIDIA: f"{gpus}",
    }
    return {
        "metadata": {
            "name": name,
            "labels": {key: value for key, value in labels.items() if value is not None},
        },
        "spec": {"taints": [{"key": NVIDIA, "effect": "NoSchedule"}] if gpus else [], **spec},
        "status": {
            "allocatable": amounts | (allocatable or {}),
            "conditions": [{"type": "Ready", "status": str(is_ready)}],
            "addresses": [{"type": "Hostname", "address": name}, {"type": "ExternalIP", "address": address}],
        },
    }


def schedule(pod, nodes, placed_pods):
    """Return the first node that fits and None, or None and why none does."""
    reasons = Counter()
    for each in nodes:
        neighbours = [it for it in placed_pods if it["spec"]["nodeName"] == each["metadata"]["name"]]
        if not (why := _why_not(pod, each, neighbours)):
            return each, None
        reasons[why] += 1
    counted = ", ".join(sorted(f"{count} {why}" for why, count in reasons.items()))
    return None, f"0/{len(nodes)} nodes are available: {counted}."


def _why_not(pod, each, neighbours):
    tolerated = {toleration["key"] for toleration in pod["spec"].get("tolerations", ())}
    if each["spec"].get("unschedulable"):
        return "node(s) were unschedulable"
    if any(
        it["key"] not in tolerated
        for it in each["spec"].get("taints", ())
        if it["effect"] != "PreferNoSchedule"
    ):
        return "node(s) had untolerated taint(s)"
    if not pod["spec"].get("nodeSelector", {}).items() <= each["metadata"]["labels"].items():
        return "node(s) didn't match Pod's node affinity/selector"
    short = sum(map(_requests, [pod, *neighbours]), Counter()) - read_amounts(each["status"]["allocatable"])
    return f"Insufficient {max(short)}" if short else None


def _requests(pod):
    return read_amounts(pod["spec"]["containers"][0]["resources"].get("requests"))
