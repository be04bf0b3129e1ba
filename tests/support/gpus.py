"""GPUs for a host that has none: a stand-in for the vendor's tool, whose answers a test can change."""

import json
from pathlib import Path

STANDINS = Path(__file__).parents[1] / "standins"
DRIVERS = {"nvidia": "570.148.08", "amd": "6.10.5"}
CARDS = {
    "nvidia": {"model": "NVIDIA H100 80GB HBM3", "memory_mib": 81559, "compute_capability": "9.0"},
    "amd": {"model": "AMD Instinct MI300X", "memory_mib": 196592},
}
IDLE = {"busy_percent": 0, "used_mib": 0, "ecc_errors": 0, "faults": []}


class StandinGpus:
    """Installs nvidia-smi or amd-smi in `folder`, which is for a host's PATH.

    A card has the fields of `CARDS` and `IDLE`, and None is the tool's "N/A". Its `faults` are among lost,
    and for NVIDIA needs_reset, needs_reboot, remap_failed, remap_pending, retirement_pending and hot.
    """

    def __init__(self, folder, vendor="nvidia", count=1, **card):
        self.tool = Path(folder) / f"{vendor}-smi"
        self._calls = self.tool.with_suffix(".calls")
        self._card = CARDS[vendor] | IDLE | card
        self._state = {"condition": "working", "driver": DRIVERS[vendor], "rocm": 7, "gpus": []}
        self.tool.parent.mkdir(parents=True, exist_ok=True)
        self._calls.write_text("")
        self._calls.chmod(0o666)  # The host's user may be another.
        self.set_count(count)
        self._put(self.tool, (STANDINS / self.tool.name).read_text(), 0o755)

    def set_count(self, count):
        self.set_tool(gpus=(self._state["gpus"] + [self._card] * count)[:count])

    def set_gpu(self, position, **card):
        self._state["gpus"][position] = self._state["gpus"][position] | card
        self.set_tool()

    def set_tool(self, **fields):
        """Set `driver`, the major version of `rocm`, or `condition`: working, hung, broken, no_driver."""
        self._state |= fields
        self._put(self.tool.with_suffix(".json"), json.dumps(self._state), 0o644)

    def calls(self):
        """The arguments of each call so far."""
        return self._calls.read_text().splitlines()

    def _put(self, path, text, mode):
        draft = path.with_suffix(".draft")  # An agent may be reading, and must never see half.
        draft.write_text(text)
        draft.chmod(mode)
        draft.rename(path)
