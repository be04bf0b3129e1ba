import re
from collections.abc import Collection
from importlib.resources import files
from shlex import quote

MAX_CONTAINER_SCRIPT = 3500
BAD_IMAGE_STATUS = 86
CONTAINER_USER = "dstackd"  # Root by another name, with a shell and a home that do not depend on the image.


def boot_script(user: str, public_key: str, *, needs_docker: bool = True) -> str:
    """A shell script that makes any common Linux image a host, and lets `user` in with the key."""
    values = {"user": user, "key": public_key, "needs_docker": "yes" if needs_docker else "no"}
    settings = "".join(f"{name}={quote(value)}\n" for name, value in values.items())
    return f"#!/bin/sh\n{settings}{files('backends').joinpath('boot.sh').read_text()}"


def container_script(public_key: str, *, port: int = 22, hidden: Collection[str] = ()) -> str:
    """A script for `/bin/sh -c` that lets root into any common image by SSH, and then stays.

    The job gets the container's variables, less the `hidden` ones. With a short key the script has at most
    `MAX_CONTAINER_SCRIPT` characters. If the image lacks something that it cannot install, it says what in
    its last line, and exits with `BAD_IMAGE_STATUS`.
    """
    source = files("backends").joinpath("container.sh").read_text()
    lines = (line for line in map(str.strip, source.splitlines()) if line and not line.startswith("#"))
    hiding = [f"unset {quote(name)}" for name in hidden]
    return "\n".join([f"set -- {quote(public_key)} {port}", *hiding, *lines, ""])


def why_bad_image(log: str) -> str | None:
    """What `container_script` gave up over, from the end of a container's output."""
    causes = re.findall(r"dstackd: (The image [^\r\n]*)", log)
    return causes[-1] if causes else None
