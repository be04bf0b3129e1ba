"""What a request to rent must be, after `create_instance.yaml` in Vast.ai's docs and its own client."""

import re

from tests.standins.clouds.vastai.wire import require

FIELDS = {
    **dict.fromkeys(("client_id", "image", "label", "runtype", "onstart", "user", "image_login"), str),
    **dict.fromkeys(("disk", "price"), int | float),
    "args": list,
    "env": dict,
    "cancel_unavail": bool,
}


def check_request(body, ask):
    for name, value in body.items():
        require(isinstance(value, FIELDS.get(name, ())), f"Invalid args: {name}")
    require(0 < len(body.get("image", "")) <= 1024, "Invalid args: image")
    require(len(body.get("label", "")) <= 256, "Invalid args: len(label) > 256")
    require(len("".join([body.get("onstart", ""), *body.get("args", [])])) <= 4096, "Invalid args: len(args)")
    require(8 <= body.get("disk", 8) <= ask["disk_space"], "Invalid args: disk")
    require(0.001 <= body.get("price", 1) <= 128, "Invalid args: price")


def script_of(body):
    """The stand-in runs nothing but a script, as root."""
    launch = body.get("runtype"), body.get("onstart"), body.get("args", [])[:-1], body.get("user")
    require(launch == ("args", "/bin/sh", ["-c"], "root"), "The stand-in cannot start this")
    return body["args"][-1]


def port_of(body):
    (port,) = (found[1] for key in body["env"] if (found := re.fullmatch(r"-p (\d+):\1", key)))
    return int(port)


def login_of(body):
    """A login for another registry is of no use to the pull."""
    if "image_login" not in body:
        return None
    found = re.fullmatch(r"-u (\S+) -p (\S+) (\S+)", body["image_login"])
    require(found, f"Invalid args: image_login {body['image_login']}")
    host = re.match(r"([^/]*[.:][^/]*|localhost)/", body["image"])
    return found.group(1, 2) if found[3] == (host[1] if host else "docker.io") else None
