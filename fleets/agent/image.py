"""For an agent inside a rented container: the job's image, as the script that started it has left it."""

from __future__ import annotations

import grp
import os
import pwd
import shutil
import stat
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Callable, NamedTuple

from .code.delivery import Layout, deliver_code
from .code.on_host import HostDestination
from .control import Switchboard
from .environment import DEFAULT_PATH, expand
from .folder import WorkloadFolder
from .polling import NEVER
from .procfs import retitle
from .protocol import Workload
from .provisions import container_environment, provide_files
from .runtime import StartFailed, explaining, pause_unless_told, quote, wait_unless_told

_OWN = Path("/.dstackd")  # As in backends/container.sh.
_FILES = _OWN / "files"


class Account(NamedTuple):
    uid: int
    gid: int
    groups: list[int]
    home: str

    def assume(self) -> None:
        """For a child that is about to run a program. It may reopen its streams, as by `/dev/stdout`."""
        for fd in (0, 1, 2):
            if os.isatty(fd) or stat.S_ISFIFO(os.fstat(fd).st_mode):
                os.fchown(fd, self.uid, -1)
        os.setgroups(self.groups)
        os.setgid(self.gid)
        os.setuid(self.uid)


def find_account(user: str) -> Account:
    """As Docker reads `user`: a number needs no entry in the image, but a name does."""
    name, _, group = user.partition(":")
    entry = next((it for it in pwd.getpwall() if name in (it.pw_name, str(it.pw_uid))), None)
    gid = (
        int(group)
        if group.isdecimal()
        else next((it.gr_gid for it in grp.getgrall() if it[0] == group), None)
    )
    if (entry is None and not name.isdecimal()) or (group and gid is None):
        raise StartFailed(f"The image has no such `user` or group: {quote(user)}.", "no_container")
    if entry is None:
        return Account(int(name), gid or 0, [], "/")
    if gid is not None:
        return Account(entry.pw_uid, gid, [], entry.pw_dir)
    return Account(entry.pw_uid, entry.pw_gid, os.getgrouplist(entry.pw_name, entry.pw_gid), entry.pw_dir)


def prepare_in_image(
    workload: Workload, account: Account | None, folder: WorkloadFolder, switchboard: Switchboard
) -> dict[str, str]:
    """Take on the job's working folder, put its code in place, and return its environment."""
    retitle(b"dstackd")  # The job can see its supervisor, and would end itself with `pkill python`.
    with explaining("Cannot read the image's environment"):
        entries = (_OWN / "environ").read_bytes().decode(errors="replace").split("\0")
        image_cwd = (_OWN / "cwd").read_text(encoding="utf-8").rstrip("\n")
    image_env = {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}
    home = image_env.get("HOME") or "/root"
    if account and home == "/root":  # That is the container engine's doing, for the user that it started.
        home = account.home
    of_image = Layout(PurePosixPath(image_cwd), PurePosixPath("/", home))
    layout = of_image._replace(cwd=of_image.resolve(workload["working_dir"] or ""))
    with explaining(f"Cannot use the working directory {quote(str(layout.cwd))}"):
        Path(layout.cwd).mkdir(parents=True, exist_ok=True)
        os.chdir(layout.cwd)
    provided = provide_files(workload, folder, seen_as=_FILES, path=image_env.get("PATH", DEFAULT_PATH))
    with explaining("Cannot write the job's files"):
        shutil.move(str(folder.files), _FILES)  # Only root can enter the agent's folder.
    if code := workload["code"]:
        if code["repo"] and code["repo"]["clone"] and shutil.which("git") is None:
            _install_git(image_env, switchboard)
        destination = _ImageDestination(layout, folder, partial(pause_unless_told, switchboard), account)
        deliver_code(code, destination, folder, switchboard)
    # The provider's variables say which GPUs are the job's.
    base = {**container_environment(workload, image_env, layout), "PWD": str(layout.cwd), **provided}
    return {**base, **expand(workload["env"], base)}


def _install_git(image_env: dict[str, str], switchboard: Switchboard) -> None:
    """If it fails, the clone says what is missing."""
    installer = subprocess.Popen(
        ["/bin/sh", str(_OWN / "install"), "git ca-certificates"],
        env={**image_env, **os.environ},  # The image may name a proxy.
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    assert installer.stdout
    fd = installer.stdout.fileno()
    while not wait_unless_told(switchboard, fd, NEVER) or os.read(fd, 4096):
        pass
    installer.wait()


class _ImageDestination(HostDestination):
    """The image is the job's alone, so its files give way. What is put there belongs to the job's user."""

    def __init__(
        self, layout: Layout, folder: WorkloadFolder, heed: Callable[[], None], account: Account | None
    ) -> None:
        super().__init__(layout, folder, heed)
        self._account = account

    def put(self, source: Path, path: PurePosixPath) -> None:
        new_folders = [folder for folder in Path(path).parents if not folder.exists()]
        is_taken_over = not self.is_occupied(path)
        super().put(source, path)
        self._hand_over([*new_folders, *([Path(path)] if is_taken_over else [])])

    def _may_replace(self, path: Path) -> bool:
        return super()._may_replace(path) or not path.is_dir()

    def _move(self, source: Path, target: Path) -> None:
        super()._move(source, target)
        self._hand_over([target])
        for parent, folders, files in os.walk(target) if self._account and not target.is_symlink() else ():
            self._hand_over([Path(parent, name) for name in folders + files])

    def _hand_over(self, paths: list[Path]) -> None:
        if self._account:
            for path in paths:
                with suppress(PermissionError):  # A network volume may know no owners.
                    os.lchown(path, self._account.uid, self._account.gid)
