from importlib.resources import files
from shlex import quote


def boot_script(user: str, public_key: str, *, needs_docker: bool = True) -> str:
    """A shell script that makes any common Linux image a host, and lets `user` in with the key."""
    values = {"user": user, "key": public_key, "needs_docker": "yes" if needs_docker else "no"}
    settings = "".join(f"{name}={quote(value)}\n" for name, value in values.items())
    return f"#!/bin/sh\n{settings}{files('backends').joinpath('boot.sh').read_text()}"
