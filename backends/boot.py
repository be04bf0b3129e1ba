from importlib.resources import files
from shlex import quote

MAX_CONTAINER_SCRIPT = 3500
BAD_IMAGE_STATUS = 86


def boot_script(user: str, public_key: str, *, needs_docker: bool = True) -> str:
    """A shell script that makes any common Linux image a host, and lets `user` in with the key."""
    values = {"user": user, "key": public_key, "needs_docker": "yes" if needs_docker else "no"}
    settings = "".join(f"{name}={quote(value)}\n" for name, value in values.items())
    return f"#!/bin/sh\n{settings}{files('backends').joinpath('boot.sh').read_text()}"


def container_script(public_key: str, *, port: int = 22) -> str:
    """A script for `/bin/sh -c` that lets root into any common image by SSH, and then stays.

    It has at most `MAX_CONTAINER_SCRIPT` characters. If the image lacks something that it cannot install,
    it says what in its last line, and exits with `BAD_IMAGE_STATUS`.
    """
    return f"key={quote(public_key)}\nport={port}\n{files('backends').joinpath('container.sh').read_text()}"
