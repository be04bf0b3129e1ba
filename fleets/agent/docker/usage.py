"""What a container uses, as the engine counts it."""

from __future__ import annotations

from .engine import EngineError, quick_engine
from .naming import container_path


def container_usage(allocation_id: str) -> tuple[float, int, int] | None:
    """Return CPU seconds so far, bytes of memory and bytes of working set, if it runs and the engine says."""
    query = {"stream": "false", "one-shot": "true"}
    try:
        stats = quick_engine().call("GET", f"{container_path(allocation_id)}/stats", query)
        nanoseconds, memory = stats["cpu_stats"]["cpu_usage"]["total_usage"], stats["memory_stats"]
        used = memory["usage"]
    except (EngineError, KeyError, TypeError):  # A container that has ended has empty statistics.
        return None
    details = memory.get("stats") or {}
    # cgroup v1 has both names, and only its total includes child groups.
    reclaimable = details.get("total_inactive_file", details.get("inactive_file", 0))
    return nanoseconds / 1e9, used, max(used - reclaimable, 0)
