"""How a workload's container is told from all others on the engine."""

from __future__ import annotations

from ..folder import WorkloadFolder

ALLOCATION_LABEL = "dstackd.allocation"
STATE_LABEL = "dstackd.state-dir"


def container_name(allocation_id: str) -> str:
    return f"dstackd-{allocation_id}"


def container_path(allocation_id: str) -> str:
    """Where the API has it."""
    return f"/containers/{container_name(allocation_id)}"


def container_labels(folder: WorkloadFolder) -> dict[str, str]:
    return {ALLOCATION_LABEL: folder.allocation_id, STATE_LABEL: str(folder.state_path)}
