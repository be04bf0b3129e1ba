"""The host's GPUs, whoever made them."""

from __future__ import annotations

from typing import Sequence


def amd_render_nodes(positions: Sequence[int]) -> list[str]:
    return [f"/dev/dri/renderD{128 + position}" for position in positions]
