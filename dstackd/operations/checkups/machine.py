"""The doctor's checks of this machine: its variables, the data folder and the disk."""

import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from django.conf import settings

from dstackd.core.encryption import KEY_FILE
from dstackd.environment import read_environment
from dstackd.monitoring.health import Check

MIN_FREE_MIB = 512
_PRIVATE_FILES = (KEY_FILE, "admin-token", "dstackd.db")
# Set by Kubernetes for a service of this name, by dstackd for a job, or for the tests.
_NOT_SETTINGS = re.compile(r"DSTACKD_(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT_\d\w+|TEST_\w+)|DSTACKD_PORT")


class _NotedVariables(dict[str, str]):
    def __init__(self) -> None:
        super().__init__(os.environ)
        self.asked: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        self.asked.add(name)
        return super().get(name, default)


def check_variables() -> Iterator[Check]:
    read_environment(variables := _NotedVariables())
    unread = sorted(name for name in variables.keys() - variables.asked if name.startswith("DSTACKD_"))
    unknown = [name for name in unread if not _NOT_SETTINGS.fullmatch(name)]
    for name in unknown:
        meant = get_close_matches(name, variables.asked, n=1, cutoff=0.8)
        way_out = f"Did you mean {meant[0]}?" if meant else "Unset it."
        yield Check("settings", False, f"{name} is no setting, and has no effect. {way_out}")
    if not unknown:
        yield Check("settings", True, "Embedded." if settings.EMBEDDED else "For PostgreSQL and Redis.")


def check_data_folder() -> Iterator[Check]:
    if not _is_data_folder_needed():
        yield Check("data folder", True, "These settings need none.")
        return
    folder, nearest = settings.DATA_DIR, _nearest(settings.DATA_DIR)
    files = [path for name in _PRIVATE_FILES if os.path.exists(path := folder / name)]  # noqa: PTH110
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        problem = f"{nearest} is no folder that this user may write to. Change that, or name another."
    elif closed := [path for path in files if not os.access(path, os.R_OK)]:
        problem = f"This user may not read {closed[0]}. Run dstackd as its owner."
    elif exposed := [path for path in files if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)]:
        problem = f"Other users may read or change {exposed[0]}. Run `chmod 600` on it."
    else:
        problem = ""
    yield Check("data folder", not problem, problem or str(folder))


def check_disk() -> Iterator[Check]:
    """Uploads wait in the folder for temporary files."""
    folder = _nearest(settings.DATA_DIR) if _is_data_folder_needed() else Path(tempfile.gettempdir())
    least = MIN_FREE_MIB if _is_data_folder_needed() else settings.UPLOAD_LIMIT_MIB
    free = shutil.disk_usage(folder).free // 2**20
    way_out = " Make room, or shorten DSTACKD_LOGS_KEEP_DAYS." * (free < least)
    yield Check("disk", free >= least, f"{free} MiB are free at {folder}.{way_out}")


def _is_data_folder_needed() -> bool:
    is_all_given = settings.SECRET_KEYS and settings.ADMIN_TOKEN
    return settings.EMBEDDED or settings.LOCAL_BLOCKS is not None or not is_all_given


def _nearest(path: Path) -> Path:
    """That exists. Unlike `Path.exists`, this asks without fail inside a folder that is closed to us."""
    return next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110
