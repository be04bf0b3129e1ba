"""AMD's GPUs, as amd-smi tells of them."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

from .health import GpuSurvey, Problem
from .protocol import GpuFacts, GpuUsage
from .tools import ToolFailed, ToolRunner, describe_failure, find_tool

PCI_VENDOR = "0x1002"

_ROCM_FOLDER = "/opt/rocm/bin"
_JSON_START = re.compile(r"^[\[{]", re.MULTILINE)  # Warnings may come before it.
_INSTINCT_MODEL = re.compile(r"\bMI\d+[A-Z]?")
_BRAND = re.compile(r"\b(AMD|Radeon|Graphics)\b|\(TM\)")


def survey(runner: ToolRunner) -> GpuSurvey | None:
    """Return None if the tool is not installed. May raise `ToolFailed`."""
    if not (tool := find_tool("amd-smi", _ROCM_FOLDER)):
        return None
    cards = _query(runner, tool, "static", "--asic", "--vram", "--driver")
    if not cards:
        return GpuSurvey([], None, [])
    driver = _text(cards[0], "driver", "version")
    return GpuSurvey([_facts(card) for card in cards], driver, _ecc_problems(runner, tool))


def usage(runner: ToolRunner) -> dict[int, GpuUsage]:
    """By position. May raise `ToolFailed`."""
    if not (tool := find_tool("amd-smi", _ROCM_FOLDER)):
        return {}
    usages: dict[int, GpuUsage] = {}
    for position, card in enumerate(_query(runner, tool, "metric", "--usage", "--mem-usage")):
        used_mib = _number(card, "mem_usage", "used_vram")
        usages[position] = {
            "busy_percent": _number(card, "usage", "gfx_activity"),
            "memory_bytes": None if used_mib is None else used_mib << 20,
        }
    return usages


def gpu_name(product: str) -> str:
    """Shorten the driver's name for a card to the one that users write: no brand or form."""
    model = _INSTINCT_MODEL.search(product)
    return model[0] if model else _BRAND.sub("", product).replace(" ", "") or "Radeon"


def _ecc_problems(runner: ToolRunner, tool: str) -> list[Problem]:
    try:
        cards = _query(runner, tool, "metric", "--ecc")
    except ToolFailed as error:
        if error.shows_gpus:
            raise
        return []  # In a virtual machine, the tool may not have this option.
    return [
        Problem("failure", f"GPU {position} has uncorrected ECC errors.")
        for position, card in enumerate(cards)
        if _number(card, "ecc", "total_uncorrectable_count")
    ]


def _query(runner: ToolRunner, tool: str, *arguments: str) -> list[Any]:
    reply = runner.run([tool, *arguments, "--json"])
    if reply.status == 0 and (cards := _parse_cards(reply.output)) is not None:
        return cards
    last_line = (reply.output + reply.errors).strip().rpartition("\n")[2]  # It may be a traceback.
    # Its status is the same with no driver as with a broken one.
    raise ToolFailed(describe_failure("amd-smi", reply.status, last_line), shows_gpus=False)


def _parse_cards(output: str) -> list[Any] | None:
    for start in _JSON_START.finditer(output):
        with suppress(ValueError):
            document, _ = json.JSONDecoder().raw_decode(output, start.start())
            # ROCm 6 prints a bare list.
            cards = document.get("gpu_data") if isinstance(document, dict) else document
            return cards if isinstance(cards, list) else None
    return None


def _facts(card: Any) -> GpuFacts:
    return {
        "vendor": "amd",
        "name": gpu_name(_text(card, "asic", "market_name") or ""),
        "memory_mib": _number(card, "vram", "size") or 0,
        "compute_capability": None,
    }


def _text(card: Any, section: str, key: str) -> str | None:
    value = _field(_field(card, section), key)
    return value if isinstance(value, str) and value != "N/A" else None


def _number(card: Any, section: str, key: str) -> int | None:
    """A quantity is bare or {"value": 5, "unit": "MB"}, and its MB are MiB."""
    value = _field(_field(card, section), key)
    if isinstance(value, dict):
        value = value.get("value")
    return round(value) if isinstance(value, (int, float)) else None


def _field(parent: Any, key: str) -> Any:
    return parent.get(key) if isinstance(parent, dict) else None  # Any part may be just "N/A".
