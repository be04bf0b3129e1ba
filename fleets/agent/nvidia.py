"""NVIDIA's GPUs, as nvidia-smi tells of them."""

from __future__ import annotations

import re
from typing import Iterator, Mapping, Sequence

from .health import GpuSurvey, Problem
from .protocol import GpuFacts, GpuUsage
from .tools import Reply, ToolFailed, ToolRunner, describe_failure, find_tool

PCI_VENDOR = "0x10de"

_WSL_FOLDER = "/usr/lib/wsl/lib"
_FORMAT = "--format=csv,noheader,nounits"
_ECC = "ecc.errors.uncorrected.volatile.total"
# Later drivers call it clocks_event_reasons, and most still take the old name.
_THERMAL_NAMES = ("clocks_throttle_reasons.hw_thermal_slowdown", "clocks_event_reasons.hw_thermal_slowdown")
_SURVEY_FIELDS = (
    "index",
    "pci.bus_id",
    "memory.total",
    "driver_version",
    "compute_cap",
    "pstate",  # Reads "[GPU requires reset]" while most others stay normal.
    "gpu_recovery_action",
    "retired_pages.pending",
    _ECC,
    *_THERMAL_NAMES,
    "name",  # Last, as it may hold a comma.
)
_REMAP_FIELDS = ("gpu_bus_id", "remapped_rows.pending", "remapped_rows.failure")
_YES = ("Yes", "1")
# No device, no driver, no library; and a wrapper script that cannot start the real tool.
_NO_GPU_STATUSES = (6, 9, 12, 126, 127)

_UNKNOWN_FIELD = re.compile(r'Field "(.+)" is not a valid field to query')
_NO_HANDLE = re.compile(r"Unable to determine the device handle for .*?([0-9A-F]+:[0-9A-F:]+\.\d)", re.I)
_BRAND = re.compile(r"\b(NVIDIA|Tesla|GeForce|Quadro|Generation|Blackwell.*)\b|\bRTX (?=A\d)")
_DATA_CENTER_MODEL = re.compile(r"[A-Z]{1,2}\d+[A-Z]?\b( NVL\b)?")


def survey(runner: ToolRunner) -> GpuSurvey | None:
    """Return None if the tool is not installed. May raise `ToolFailed`."""
    if not (tool := find_tool("nvidia-smi", _WSL_FOLDER)):
        return None
    reply, rows = _query_known_fields(runner, tool)
    # Some drivers go on to list the other GPUs, and some stop here.
    lost = _NO_HANDLE.findall(reply.output + reply.errors)
    problems = [Problem("failure", f"The GPU at {address} has fallen off the bus.") for address in lost]
    if reply.status != 0 and not lost:
        first_line = (reply.output + reply.errors).strip().partition("\n")[0]
        failure = describe_failure("nvidia-smi", reply.status, first_line)
        raise ToolFailed(failure, shows_gpus=reply.status not in _NO_GPU_STATUSES)
    remaps = _query_remaps(runner, tool) if rows else {}
    for row in rows:
        problems += _problems({**row, **remaps.get(row["pci.bus_id"], {})})
    return GpuSurvey([_facts(row) for row in rows], rows[0]["driver_version"] if rows else None, problems)


def usage(runner: ToolRunner) -> dict[int, GpuUsage]:
    """By position. May raise `ToolFailed`."""
    if not (tool := find_tool("nvidia-smi", _WSL_FOLDER)):
        return {}
    fields = ("index", "utilization.gpu", "memory.used")
    usages: dict[int, GpuUsage] = {}
    for row in _gpu_rows(runner.run([tool, f"--query-gpu={','.join(fields)}", _FORMAT]), fields):
        used_mib = _number(row["memory.used"])
        usages[int(row["index"])] = {
            "busy_percent": _number(row["utilization.gpu"]),
            "memory_bytes": None if used_mib is None else used_mib << 20,
        }
    return usages


def gpu_name(product: str) -> str:
    """Shorten the driver's name for a card to the one that users write: no brand, form or memory size."""
    name = _BRAND.sub("", product).strip()
    model = _DATA_CENTER_MODEL.match(name)
    return (model[0] if model else name).replace(" ", "")


def _query_known_fields(runner: ToolRunner, tool: str) -> tuple[Reply, list[dict[str, str]]]:
    """A driver refuses the whole query for one field that it lacks, but says which."""
    fields = list(_SURVEY_FIELDS)
    while True:
        reply = runner.run([tool, f"--query-gpu={','.join(fields)}", _FORMAT])
        unknown = _UNKNOWN_FIELD.search(reply.output + reply.errors)
        if not unknown or unknown[1] not in fields:
            return reply, _gpu_rows(reply, fields)
        fields.remove(unknown[1])


def _query_remaps(runner: ToolRunner, tool: str) -> dict[str, dict[str, str]]:
    """By bus id. Drivers and cards from before Ampere have nothing to say, which is no fault."""
    reply = runner.run([tool, f"--query-remapped-rows={','.join(_REMAP_FIELDS)}", _FORMAT])
    return {row["gpu_bus_id"]: row for row in _rows(reply, _REMAP_FIELDS)}


def _gpu_rows(reply: Reply, fields: Sequence[str]) -> list[dict[str, str]]:
    return [row for row in _rows(reply, fields) if row["index"].isdigit()]  # Warnings come among the rows.


def _rows(reply: Reply, fields: Sequence[str]) -> list[dict[str, str]]:
    lines = (line.split(",", len(fields) - 1) for line in reply.output.splitlines())
    return [dict(zip(fields, map(str.strip, values))) for values in lines if len(values) == len(fields)]


def _facts(row: Mapping[str, str]) -> GpuFacts:
    capability = re.fullmatch(r"(\d+)\.(\d+)", row.get("compute_cap", ""))
    return {
        "vendor": "nvidia",
        "name": gpu_name(row["name"]),
        # A card that shares the host's memory says "[N/A]". Leaving it out would shift the others' positions.
        "memory_mib": _number(row["memory.total"]) or 0,
        "compute_capability": (int(capability[1]), int(capability[2])) if capability else None,
    }


def _problems(row: Mapping[str, str]) -> Iterator[Problem]:
    gpu = f"GPU {row['index']}"
    recovery = row.get("gpu_recovery_action", "")
    if "[GPU is lost]" in row.values():
        yield Problem("failure", f"{gpu} has fallen off the bus.")
    if "[GPU requires reset]" in row.values() or "Reset" in recovery or "Reboot" in recovery:
        yield Problem("failure", f"{gpu} needs a reset.")
    if _number(row.get(_ECC, "")):
        yield Problem("failure", f"{gpu} has uncorrected ECC errors.")
    if row.get("remapped_rows.failure") in _YES:
        yield Problem("failure", f"{gpu} failed to remap a faulty row of its memory.")
    if row.get("remapped_rows.pending") in _YES:
        yield Problem("warning", f"{gpu} has rows of memory waiting to be remapped.")
    if row.get("retired_pages.pending") in _YES:
        yield Problem("warning", f"{gpu} has pages of memory waiting to be retired.")
    if any(row.get(name) == "Active" for name in _THERMAL_NAMES):
        yield Problem("warning", f"{gpu} is too hot, and its hardware has slowed it down.")


def _number(value: str) -> int | None:
    return int(value) if value.isdigit() else None
