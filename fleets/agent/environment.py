"""A job's environment variables. None is taken from the agent's own."""

from __future__ import annotations

import os
import pwd
from collections import defaultdict
from pathlib import Path
from string import Template
from typing import Iterable, Mapping

from .gpus import amd_runtime_indexes
from .protocol import Workload

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def job_environment(workload: Workload, cwd: Path, provided: Mapping[str, str]) -> dict[str, str]:
    devices = _visible_devices(workload)
    base = {
        "LANG": "C.UTF-8",
        "TERM": "xterm-256color",
        "PAGER": "cat",  # Output goes to a terminal, but nobody is there to turn the page.
        "DSTACK_WORKING_DIR": str(cwd),
        **_account(fallback_home=cwd),
        **provided,
        **devices,
    }
    templates = {name: text for name, text in workload["env"].items() if name not in devices}
    return {**base, **expand(templates, base)}


def account_name() -> str:
    return _account(fallback_home=Path())["USER"]


def account_home(*, fallback: Path) -> Path:
    return Path(_account(fallback_home=fallback)["HOME"])


def _visible_devices(workload: Workload) -> dict[str, str]:
    """To CUDA and to ROCm alike, an empty list means none."""
    gpus = workload["gpus"]
    if workload["gpu_vendor"] == "amd":
        return {
            "ROCR_VISIBLE_DEVICES": _join(amd_runtime_indexes(gpus)),
            "CUDA_VISIBLE_DEVICES": _join(range(len(gpus))),  # HIP applies it to what the other has left.
        }
    return {
        "CUDA_VISIBLE_DEVICES": _join(gpus),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # The order in which nvidia-smi listed them.
    }


def _join(indexes: Iterable[int]) -> str:
    return ",".join(map(str, indexes))


def _account(*, fallback_home: Path) -> dict[str, str]:
    try:
        entry = pwd.getpwuid(os.getuid())
        name, home = entry.pw_name, entry.pw_dir
    except KeyError:  # Containers are often run under a bare number.
        name, home = str(os.getuid()), str(fallback_home)
    return {"HOME": home, "USER": name, "LOGNAME": name}


def expand(templates: Mapping[str, str], base: Mapping[str, str]) -> dict[str, str]:
    """Expand references one level deep, so that order does not matter and cycles end."""
    defaults = defaultdict(str, base)
    scope = defaultdict(str, base)
    scope.update({name: Template(text).safe_substitute(defaults) for name, text in templates.items()})
    return {
        name: Template(text).safe_substitute(scope, **{name: defaults[name]})
        for name, text in templates.items()
    }
