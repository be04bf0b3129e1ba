"""Offers: what each node has left.

A pod is bound to its offer's type of node, not to the node. The cluster's scheduler knows what is free at
that moment, so jobs that all chose one offer between two surveys spread over the nodes that have room.
"""

from collections import defaultdict
from dataclasses import replace

from backends.kubernetes.amounts import Amounts, mib, read_amounts, requests_of
from backends.kubernetes.cluster import NODES, Cluster, condition
from backends.kubernetes.gpus import RESOURCES, UNKNOWN, Model, identify
from backends.matching import MIB_PER_GB
from backends.offers import Availability, Feature, Hardware, Listing, Offer, Traits
from backends.protocol import Json
from backends.resources import CpuArch
from backends.types import BackendType

_ARCH_LABEL, _OS_LABEL = "kubernetes.io/arch", "kubernetes.io/os"
_TYPE_LABEL = "node.kubernetes.io/instance-type"
_ARCHES = {"amd64": CpuArch.X86, "arm64": CpuArch.ARM}


def list_offers(cluster: Cluster) -> list[Listing]:
    security = (
        cluster.read_namespace()["metadata"].get("labels", {}).get("pod-security.kubernetes.io/enforce")
    )
    lacks = () if security in (None, "privileged") else (Feature.PRIVILEGED, Feature.INSTANCE_VOLUMES)
    nodes = list(filter(_takes_jobs, cluster.api.items(NODES)))
    by_daemons, by_others = _requests_by_node(cluster)
    free: list[Listing] = []
    # By type, the whole of a node that is in use. A plan then shows what to wait for.
    busy: dict[str, Listing] = {}
    has_idle_node = set()
    for node in nodes:
        name = node["metadata"]["name"]
        whole = read_amounts(node["status"].get("allocatable")) - by_daemons[name]
        if (listing := _listing(cluster.region, node, whole, lacks)) is None:
            continue
        if rest := _listing(cluster.region, node, whole - by_others[name], lacks):
            free.append(rest)
        kind = listing.offer.instance_type
        if rest and _size(rest) == _size(listing):
            has_idle_node.add((kind, _size(listing)))
        if kind not in busy or _size(listing) > _size(busy[kind]):
            busy[kind] = listing
    waiting = (it for kind, it in busy.items() if (kind, _size(it)) not in has_idle_node)
    return [*free, *(replace(it, availability=Availability.NOT_AVAILABLE) for it in waiting)]


def _size(listing: Listing) -> tuple[int, int, int]:
    hardware = listing.offer.hardware
    return len(hardware.gpus), hardware.cpus, hardware.memory_mib // MIB_PER_GB


def _takes_jobs(node: Json) -> bool:
    labels = node["metadata"].get("labels", {})
    return (
        condition(node, "Ready") is not None
        and not node["spec"].get("unschedulable")
        and labels.get(_OS_LABEL) == "linux"
        and labels.get(_ARCH_LABEL) in _ARCHES
        and _barring_taints(node) <= set(RESOURCES.values())
    )


def _barring_taints(node: Json) -> set[str]:
    return {taint["key"] for taint in node["spec"].get("taints", ()) if taint["effect"] != "PreferNoSchedule"}


def _requests_by_node(cluster: Cluster) -> tuple[defaultdict[str, Amounts], defaultdict[str, Amounts]]:
    """Those of the pods that stay as long as their node, and those of the others."""
    by_daemons: defaultdict[str, Amounts] = defaultdict(Amounts)
    by_others: defaultdict[str, Amounts] = defaultdict(Amounts)
    placed = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
    for pod in cluster.api.items("/api/v1/pods", fieldSelector=placed):
        owners = {owner["kind"] for owner in pod["metadata"].get("ownerReferences", ())}
        totals = by_daemons if owners & {"DaemonSet", "Node"} else by_others
        totals[pod["spec"]["nodeName"]] += requests_of(pod)
    return by_daemons, by_others


def _listing(region: str, node: Json, free: Amounts, lacks: tuple[Feature, ...]) -> Listing | None:
    """None if that is too little for any job."""
    cpus, memory_mib, disk_gb = (
        free["cpu"] // 1000,
        mib(free["memory"]),
        mib(free["ephemeral-storage"]) // 1024,
    )
    if not (cpus and memory_mib and disk_gb and free["pods"]):
        return None
    labels, model = node["metadata"]["labels"], _model_of(node)
    gpus = (model.gpu,) * (free[RESOURCES[model.gpu.vendor]] // 1000) if model else ()
    hardware = Hardware(cpus, memory_mib, disk_gb * MIB_PER_GB, gpus, _ARCHES[labels[_ARCH_LABEL]])
    selector = {label: labels[label] for label in (_OS_LABEL, _ARCH_LABEL, _TYPE_LABEL) if label in labels}
    return Listing(
        Offer(BackendType.KUBERNETES, region, _type_of(labels, model), hardware, is_container=True),
        disk_range_gb=(1, disk_gb),
        details={
            "selector": selector | dict(model.selector if model else {}),
            "taints": sorted(_barring_taints(node)),
        },
        # Nodes without GPUs come first, so that jobs without any leave the others' CPUs alone.
        traits=Traits(lacks, is_divisible=True, score=0 if model else 1),
    )


def _model_of(node: Json) -> Model | None:
    allocatable = read_amounts(node["status"].get("allocatable"))
    vendor = next((vendor for vendor, resource in RESOURCES.items() if allocatable[resource]), None)
    return None if vendor is None else identify(vendor, node["metadata"]["labels"])


def _type_of(labels: dict[str, str], model: Model | None) -> str:
    """A cloud's own name. Elsewhere the label is missing, or names the distribution."""
    if (named := labels.get(_TYPE_LABEL, "")) not in ("", "k3s", "rke2"):
        return named
    if model is None:
        return labels[_ARCH_LABEL]
    gpu = model.gpu
    card = gpu.vendor if gpu.name == UNKNOWN else f"{gpu.name}-{gpu.memory_mib // MIB_PER_GB}GB"
    return f"{labels[_ARCH_LABEL]}-{card}"
