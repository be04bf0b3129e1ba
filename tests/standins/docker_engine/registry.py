"""The images that can be pulled, under any tag or digest but `missing`, and how each pull goes."""

import base64
import json
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from .messages import Refusal

PRIVATE_IMAGE = "registry.test:5000/team/private"
LOGIN = {"username": "ada", "password": "open/sesame?>>~"}
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
BUSYBOX = shutil.which("busybox") or "busybox"

_REFERENCE = re.compile(r"((?:[\w.-]+:\d+/)?[a-z0-9][a-z0-9._/-]*)(?::(\w[\w.-]*)|@(sha256:[0-9a-f]{64}))?")
_PASSWD = """\
root:x:0:0:root:/root:/bin/sh
app:x:1000:1000::/home/app:/bin/sh
nobody:x:65534:65534:nobody:/home:/bin/false
"""
_BASH = {"bin/bash": 'exec /bin/sh "$@"'}
# Only `uv venv`, which makes an environment whose `python` tells its version.
_UV = r"""
version=3.12
while shift && [ $# -gt 0 ]; do
    case $1 in
    --python) shift; version=$1 ;;
    /*) folder=$1 ;;
    esac
done
mkdir -p "$folder/bin" && cd "$folder/bin" || exit
printf '#!/bin/sh\necho Python %s\n' "$version" >python && chmod +x python
"""
_TOOLS = {**_BASH, "usr/local/bin/uv": _UV, "usr/local/bin/start-dockerd": "echo dockerd started"}


@dataclass(frozen=True)
class Image:
    config: dict[str, Any] = field(default_factory=lambda: {"Cmd": ["sh"], "Env": [f"PATH={PATH}"]})
    scripts: dict[str, str] = field(default_factory=dict)
    lacks: tuple[str, ...] = ()  # Of BusyBox's programs.
    borrows: str | None = None  # A program of the host's /usr/bin, with the host's libraries.
    pull_error: str | None = None  # Comes inside the stream.
    start_error: str | None = None

    def host_paths(self) -> list[str]:
        paths = [f"/usr/bin/{self.borrows}", "/usr/lib", "/lib", "/lib64"] if self.borrows else []
        return [path for path in paths if Path(path).exists()]

    def unpack(self, root: Path) -> None:
        """The sandbox adds /bin/busybox, which all its programs are links to."""
        for name in ("bin", "etc", "root", "home/app", "tmp", "usr/local/bin"):
            (root / name).mkdir(parents=True)
        (root / "etc/passwd").write_text(_PASSWD)
        for name in _applets() - {"busybox", *self.lacks}:
            (root / "bin" / name).symlink_to("busybox")
        for name, text in self.scripts.items():
            (root / name).write_text(f"#!/bin/sh\n{text}\n")
            (root / name).chmod(0o755)


IMAGES = {
    "busybox": Image(),
    "dstackai/base": Image(scripts=_TOOLS),
    "dstackai/dind": Image(scripts=_TOOLS),
    PRIVATE_IMAGE: Image(scripts=_BASH),
    "test/app": Image(
        {
            "Entrypoint": ["echo", "entrypoint"],
            "Cmd": ["command"],
            "User": "app",
            "WorkingDir": "/srv",
            "Env": [f"PATH=/opt/app/bin:{PATH}", "FLAVOUR=mint", "NVIDIA_VISIBLE_DEVICES=all"],
            "Volumes": {"/data": {}},
        }
    ),
    "test/no-shell": Image(lacks=("sh",)),  # Tests give it commands through /bin/ash.
    "test/no-nc": Image(lacks=("nc",)),
    **{f"test/{name}": Image(lacks=("nc",), borrows=name) for name in ("python3", "perl", "socat", "bash")},
    "test/slow": Image(),  # Stuck on one layer until FOLDER/let-pulls-finish exists.
    "test/disk-full": Image(
        pull_error="failed to register layer: Error processing tar file(exit status 1): "
        "write /usr/lib/libtorch.so: no space left on device"
    ),
    "test/indiscreet": Image(pull_error=f"denied: {LOGIN['password']} has expired\0"),
    "test/ports-taken": Image(
        start_error="driver failed programming external connectivity on endpoint job: "
        "Bind for 127.0.0.1:32768 failed: port is already allocated"
    ),
}


class Store:
    """The images on the host."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._present: set[tuple[str, str]] = set()

    def find(self, name: str) -> Image:
        if _split(name) not in self._present:
            raise Refusal(404, f"No such image: {name}")
        return IMAGES[_split(name)[0]]

    def pull(self, name: str, tag: str, auth: str | None) -> Iterator[Any]:
        repository, version = _split(f"{name}{'@' if ':' in tag else ':'}{tag}")
        if (self._folder / "registry-is-down").exists():
            raise Refusal(500, 'Get "https://registry-1.docker.io/v2/": dial tcp: i/o timeout')
        if repository not in IMAGES:
            raise Refusal(
                404,
                f"pull access denied for {repository}, repository does not exist or may require "
                "'docker login': denied: requested access to the resource is denied",
            )
        if repository == PRIVATE_IMAGE:
            _check_login(auth, version)
        if version == "missing":
            raise Refusal(404, f"manifest for {name}:{tag} not found: manifest unknown: manifest unknown")
        return self._download(repository, version)

    def _download(self, repository: str, version: str) -> Iterator[Any]:
        progress = {"status": "Downloading", "progressDetail": {"current": 512, "total": 2048}, "id": "9ad6"}
        yield {"status": f"Pulling from {repository}", "id": version}
        yield progress
        while repository == "test/slow" and not (self._folder / "let-pulls-finish").exists():
            time.sleep(0.05)
            yield progress
        if error := IMAGES[repository].pull_error:
            yield {"errorDetail": {"message": error}, "error": error}
            return
        self._present.add((repository, version))
        yield {"status": f"Status: Downloaded newer image for {repository}:{version}"}


def _split(name: str) -> tuple[str, str]:
    if not (match := _REFERENCE.fullmatch(name)):
        raise Refusal(400, "invalid reference format")
    return match[1], match[2] or match[3] or "latest"


def _check_login(auth: str | None, version: str) -> None:
    server, _, path = PRIVATE_IMAGE.partition("/")
    request = f'Head "https://{server}/v2/{path}/manifests/{version}"'
    if not auth:
        raise Refusal(500, f"{request}: no basic auth credentials")
    is_url_safe = not {"+", "/"} & set(auth)
    if not is_url_safe or json.loads(base64.urlsafe_b64decode(auth)) != LOGIN | {"serveraddress": server}:
        raise Refusal(500, f"{request}: unauthorized: incorrect username or password")


@cache
def _applets() -> set[str]:
    return set(subprocess.check_output([BUSYBOX, "--list"], text=True).split())
