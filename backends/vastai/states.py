"""What an instance's row says of it."""

import re

from backends.protocol import Json, Loss, Machine, MachineState
from backends.vastai.tickets import SSH_PORT

_BAD_IMAGE = re.compile(
    "pull access denied|repository does not exist|manifest unknown|manifest for .* not found|"
    "no matching manifest|invalid reference format|unauthorized|access to the resource is denied|"
    "login failed|exec format error|executable file not found|exec: .* no such file|unable to find user",
    re.IGNORECASE,
)
_BAD_HOST = re.compile("error response from daemon|OCI runtime", re.IGNORECASE)
_BEFORE_RUNNING = (None, "created", "loading")


def machine_of(row: Json) -> Machine:
    """Its message may hold a secret."""
    status, words = row.get("actual_status"), (row.get("status_msg") or "").strip()

    def stopped(loss: Loss | None, why: str) -> Machine:
        return Machine(str(row["id"]), MachineState.STOPPED, loss=loss, message=why)

    has_run = status == "running" or words.startswith("success")
    if not has_run and _BAD_IMAGE.search(words):
        return stopped(Loss.BAD_IMAGE, f"Vast.ai says: {words}")
    if not has_run and _BAD_HOST.search(words):
        return stopped(Loss.NO_CAPACITY, f"The host cannot start the container. Vast.ai says: {words}")
    if is_stopped(row):
        if status in _BEFORE_RUNNING:
            return stopped(Loss.NO_CAPACITY, "Vast.ai stopped it before it ran: its GPUs were taken.")
        if row.get("is_bid"):
            return stopped(Loss.INTERRUPTED, "It was outbid, or the account's credit has run out.")
        return stopped(None, "Somebody has stopped it, or the account's credit has run out.")
    if status == "exited":
        return stopped(None, "Its container has exited.")
    if status in ("offline", "unknown"):
        if has_run:  # Its job may outlast the host's outage.
            return Machine(str(row["id"]), MachineState.RUNNING)
        return stopped(Loss.NO_CAPACITY, "Its host has lost touch with Vast.ai.")
    return _reachable(row) or Machine(str(row["id"]), MachineState.STARTING, message=words)


def is_stopped(row: Json) -> bool:
    is_meant_to = all(row.get(key) == "stopped" for key in ("cur_state", "next_state", "intended_status"))
    return is_meant_to or row.get("actual_status") == "stopped"


def has_exited(row: Json) -> bool:
    """By itself."""
    return row.get("actual_status") == "exited" and not is_stopped(row)


def _reachable(row: Json) -> Machine | None:
    address = (row.get("public_ipaddr") or "").strip()
    mappings = (row.get("ports") or {}).get(f"{SSH_PORT}/tcp")
    if row.get("actual_status") != "running" or not address or not mappings:
        return None
    return Machine(str(row["id"]), MachineState.RUNNING, address, port=int(mappings[0]["HostPort"]))
