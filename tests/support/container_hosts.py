"""A rented container for tests: a command as root of namespaces of its own, on a made-up image.

The image has this machine's `/usr`, read-only. It is as awkward as real ones get: Python is only on its own
`PATH`, root is locked and has no shell, and its sshd is configured to let nobody in.
"""

import shutil
from pathlib import Path

from tests.support.machines import NamespaceMachine

PYTHON = Path("/usr/bin/python3").resolve()
SSHD = Path("/usr/sbin/sshd")
# Where a test's package manager finds the real programs, which the image may lack.
STORE = "/opt/store"
IMAGE_ENVIRONMENT = {
    "PATH": "/opt/conda/bin:/usr/local/bin:/usr/bin:/bin",
    "HOME": "/root",
    "FROM_IMAGE": "two\nlines",
}
_FILES = {
    "etc/passwd": "root:x:0:0::/root:/usr/sbin/nologin\napp:x:1000:1000::/home/app:/bin/sh",
    "etc/shadow": "root:!:19000::::::\n",
    "etc/group": "root:x:0:\napp:x:1000:\nvideo:x:44:app\n",
    "etc/hosts": "127.0.0.1 localhost\n",
    "etc/ssh/sshd_config": "PermitRootLogin no\nAllowTcpForwarding no\n",
    "root/.bashrc": "exit 1\n",
    "app/main.txt": "of the image\n",
}


class ContainerMachine(NamespaceMachine):
    """`root` is its file system as this process sees it, but for what is mounted there."""

    def __init__(self, folder, addresses, *, lacks=(), programs=None, volumes=None):
        """It `lacks` any of "sshd" and "python". `volumes` maps paths in it to folders of this machine."""
        super().__init__(folder, addresses)
        self.root, self.address = folder / "root", next(iter(addresses.values()))
        self._hidden = [PYTHON, Path("/usr/bin/apt-get"), *([SSHD] if "sshd" in lacks else [])]
        self._binds = {
            "/usr/local/bin": folder / "bin",
            f"{STORE}/python3": PYTHON,
            f"{STORE}/sshd": SSHD,
            **(volumes or {}),
        }
        for name in ("usr", "dev", "proc", "tmp", "home/app", "opt/conda/bin", "etc/alternatives", "etc/ssh"):
            (self.root / name).mkdir(parents=True)
        for name in ("bin", "sbin", "lib", "lib64"):
            (self.root / name).symlink_to(f"usr/{name}")
        for name, text in _FILES.items():
            (self.root / name).parent.mkdir(exist_ok=True)
            (self.root / name).write_text(text)
        (self.root / "tmp").chmod(0o1777)
        shutil.chown(self.root / "home/app", 1000, 1000)
        if "python" not in lacks:
            (self.root / "opt/conda/bin/python").symlink_to(f"{STORE}/python3")
        for name, text in (programs or {}).items():
            (folder / "bin" / name).write_text(text)
            (folder / "bin" / name).chmod(0o755)

    def start(self, script, environment=None, *, uid=0):
        variables = [f"{name}={value}" for name, value in (IMAGE_ENVIRONMENT | (environment or {})).items()]
        enter = ["/usr/bin/unshare", f"--root={self.root}", "--wd=/app", f"--setuid={uid}"]
        with (self.folder / "log").open("ab") as log:
            merged = ["sh", "-c", 'exec "$@" >&2 </dev/null', "sh"]
            self.boot([*merged, "env", "-i", *variables, *enter, "/bin/sh", "-c", script], log)

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def ending(self):
        """Its exit status and its log, once it has exited."""
        return None if self.is_on() else (self._unshare.returncode, self.log())

    def _mounts(self):
        lines = [
            f"/usr {self.root}/usr none bind,ro",
            f"/etc/alternatives {self.root}/etc/alternatives none bind,ro",
            f"/dev {self.root}/dev none rbind",
            f"proc {self.root}/proc proc nosuid,nodev,noexec",
        ]
        for target, source in self._binds.items():
            inside = self.root / target.lstrip("/")
            inside.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                inside.mkdir(exist_ok=True)
            else:
                inside.touch()
            lines.append(f"{source} {inside} none {'bind' if source.is_dir() else 'bind,ro'}")
        lines += [f"/dev/null {self.root}{path} none bind" for path in self._hidden]
        return "\n".join([*lines, ""])
