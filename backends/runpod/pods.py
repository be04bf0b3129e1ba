"""How a pod is doing. Runpod restarts a container that fails, and tells why only in its log."""

import re
from dataclasses import replace

from backends.boot import why_bad_image
from backends.http import MAX_TEXT_LENGTH
from backends.protocol import Json, Loss, Machine, MachineState
from backends.runpod.api import NO_BALANCE, RunpodApi
from backends.runpod.stock import is_out_of_credit

STOPPED = ("EXITED", "ERROR")
LOG_LINES = 50
PORT_DUE_SECONDS = 180  # After the container's start.

# The host's errors that every other host would have too, unlike a registry's rate limit or a broken driver.
_BAD_IMAGE = re.compile(
    r"error pulling image.*(denied|unauthorized|not found|manifest unknown|no matching manifest|invalid ref)"
    r"|error starting container.*(/bin/sh.*no such file|exec format error)",
    re.IGNORECASE,
)


def look_at(api: RunpodApi, listed: Json, *, reads_log: bool = True) -> Machine:
    """`listed` is from a list, which has no addresses."""
    if listed["status"] == "PROVISIONING":
        return Machine(listed["id"], MachineState.STARTING)
    pod = api.find(f"/pods/{listed['id']}")
    if pod is None or pod["status"] == "TERMINATED":
        return Machine(listed["id"], MachineState.GONE)
    machine = _as_shown(pod)
    if machine.state is MachineState.STOPPED and is_out_of_credit(api):
        return replace(machine, loss=Loss.OVER_QUOTA, message=NO_BALANCE)
    if reads_log or machine.state is MachineState.STOPPED:
        return _as_logged(api, machine, has_container=bool(pod.get("runtime")))
    return machine


def _as_shown(pod: Json) -> Machine:
    if pod["status"] in STOPPED:
        return Machine(pod["id"], MachineState.STOPPED, message=f"Runpod shows it as {pod['status']}.")
    runtime, direct, cluster = pod.get("runtime") or {}, pod["ssh"]["direct"], pod.get("cluster")
    if pod["status"] != "RUNNING" or (cluster and not cluster.get("ip")):
        return Machine(pod["id"], MachineState.STARTING)
    if direct:
        return Machine(
            pod["id"], MachineState.RUNNING, direct["host"], cluster and cluster["ip"], direct["port"]
        )
    # Not all of the community's hosts have a public address, and a request cannot ask for one.
    if pod["cloud"] == "COMMUNITY" and runtime.get("uptime", 0) > PORT_DUE_SECONDS:
        why = "Runpod has put the pod on a host that gives it no public port."
        return Machine(pod["id"], MachineState.STOPPED, loss=Loss.NO_CAPACITY, message=why)
    return Machine(pod["id"], MachineState.STARTING)


def _as_logged(api: RunpodApi, machine: Machine, *, has_container: bool) -> Machine:
    events = [it for it in api.listen(f"/pods/{machine.id}/logs", tail=LOG_LINES) if isinstance(it, dict)]

    def lines(source: str) -> list[str]:
        return [str(event.get("line")) for event in events if event.get("source") == source]

    errors = [] if has_container else [line for line in lines("system") if line.lower().startswith("error")]
    cause = why_bad_image("\n".join(lines("container"))) or next(filter(_BAD_IMAGE.search, errors), None)
    if cause:
        return Machine(machine.id, MachineState.STOPPED, loss=Loss.BAD_IMAGE, message=_short(cause))
    return replace(machine, message=_short(f"{machine.message} {errors[-1]}")) if errors else machine


def _short(text: str) -> str:
    """Docker puts the cause at the end of a long chain."""
    text, half = text.strip(), MAX_TEXT_LENGTH // 2
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[:half]} ... {text[-half:]}"
