"""Whether a replica asks for more than a whole quota, so that no wait would let it start."""

from collections.abc import Sequence

from backends.resources import DEFAULT_GPU
from dstackd.core.specs.sharing import ANY_GPU
from runs.decisions.demand import Demand
from runs.decisions.standing import Limits


def why_above(demand: Demand, ceilings: Sequence[Limits]) -> str | None:
    """Of a range of GPUs, only the least counts."""
    gpu = demand.resources.gpu or DEFAULT_GPU
    each, nodes = gpu.count.min or 0, demand.nodes
    for ceiling in ceilings:
        if ceiling.max_active_runs == 0:
            return f"`max_active_runs` of {ceiling.whose} is 0"
        if ceiling.max_instances is not None and nodes > ceiling.max_instances:
            limit = f"`max_instances` of {ceiling.whose} is {ceiling.max_instances}"
            return f"it needs {_count(nodes, 'instance')}, and {limit}"
        if each * nodes > ceiling.max_gpus.get(ANY_GPU, each * nodes):
            return f"it needs {_gpus(each, nodes)}, and {_quota(ceiling, ANY_GPU)}"
    return _why_no_type(gpu.name, each, nodes, ceilings) if gpu.name and each else None


def _why_no_type(names: Sequence[str], each: int, nodes: int, ceilings: Sequence[Limits]) -> str | None:
    """Nodes may differ in type, so each type that the run accepts adds room for some of them."""
    room, quotas = 0, []
    for name in dict.fromkeys(name.lower() for name in names):
        limiting = [ceiling for ceiling in ceilings if name in ceiling.max_gpus]
        if not limiting:
            return None
        tightest = min(limiting, key=lambda ceiling: ceiling.max_gpus[name])
        room += tightest.max_gpus[name] // each
        quotas.append(_quota(tightest, name))
    return f"it needs {_gpus(each, nodes)}, and {', and '.join(quotas)}" if room < nodes else None


def _quota(ceiling: Limits, name: str) -> str:
    return f"`max_gpus.{name}` of {ceiling.whose} is {ceiling.max_gpus[name]}"


def _gpus(each: int, nodes: int) -> str:
    return _count(each * nodes, "GPU") + (f" on {nodes} nodes" if nodes > 1 else "")


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
