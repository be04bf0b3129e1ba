"""What a pod's status means, in the cluster's own words. It calls nobody."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta

from backends.boot import why_bad_image
from backends.kubernetes.api import sentence
from backends.kubernetes.cluster import condition
from backends.kubernetes.manifests import CONTAINER
from backends.protocol import Json, Loss, Machine, MachineState

# For a cause that may pass, since the pod came to its node. The kubelet retries.
PATIENCE = timedelta(minutes=3)
PULL_TRIES = 3  # A large image may use up that time before its first failure.

# Events of a pod that was taken away, the most telling first. A drain leaves only the kubelet's `Killing`.
_DISRUPTIONS = ("Preempted", "Evicted", "TaintManagerEviction", "Killing", "NodeNotReady")
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "RegistryUnavailable", "ImageInspectError")
_HOPELESS_IMAGES = ("InvalidImageName", "ErrImageNeverPull", "SignatureValidationFailed")
_REFUSED_PULL = re.compile(
    r"not found|manifest unknown|unauthorized|denied|forbidden|does not exist|no match for platform",
    re.IGNORECASE,
)
_CANNOT_RUN_SHELL = re.compile(
    r"/bin/sh\W+(stat /bin/sh: )?(no such file|exec format error|permission denied)"
)

Trouble = tuple[Loss | None, str]


def machine_of(pod: Json, now: datetime, events: Sequence[Json] = ()) -> Machine:
    """One that runs has no `hostname` yet, as that is of no use without the jump pod."""
    name, status = pod["metadata"]["name"], pod.get("status", {})
    loss, why = trouble_of(pod, now, events) or (None, "")
    if "deletionTimestamp" in pod["metadata"]:
        return Machine(name, MachineState.LEAVING, loss=loss, message=why)
    if why:
        return Machine(name, MachineState.STOPPED, loss=loss, message=why)
    if "running" in _container_state(pod) and status.get("podIP"):
        return Machine(name, MachineState.RUNNING, internal_address=status["podIP"])
    delay = condition(pod, "PodScheduled", "False") or _container_state(pod).get("waiting", {})
    if events and not delay.get("message"):  # As when a volume cannot be mounted.
        delay = max(events, key=lambda it: str(it.get("lastTimestamp") or ""))
    return Machine(name, MachineState.STARTING, message=_words(delay))


def trace_of(name: str, events: Sequence[Json]) -> Machine | None:
    """Of a pod that is gone. One that is preempted or drained is deleted sooner than anybody looks."""
    for reason in _DISRUPTIONS:
        for event in (it for it in events if it.get("reason") == reason):
            why = "The pod was deleted, as by a drain of its node." if reason == "Killing" else _words(event)
            return Machine(name, MachineState.GONE, loss=_loss_by_kubelet(event), message=why)
    return None


def is_late(pod: Json, now: datetime) -> bool:
    """Its container has been waiting on a node for long."""
    since = pod.get("status", {}).get("startTime")
    is_waiting = "waiting" in _container_state(pod)
    return bool(is_waiting and since and now - datetime.fromisoformat(since) > PATIENCE)


def trouble_of(pod: Json, now: datetime, events: Sequence[Json] = ()) -> Trouble | None:
    """None while it runs, or may yet."""
    status, state = pod.get("status", {}), _container_state(pod)
    is_over = status.get("phase") in ("Failed", "Succeeded")
    # The condition alone is only an intent, which the cluster may give up.
    if (is_over or "deletionTimestamp" in pod["metadata"]) and (
        disruption := condition(pod, "DisruptionTarget")
    ):
        return Loss.INTERRUPTED, _words(status if status.get("message") else disruption)
    if is_over and status.get("reason"):
        return _loss_by_kubelet(status), _words(status)
    if "terminated" in state:
        return _exit(state["terminated"])
    if is_over:
        return None, f"The pod's phase is {status['phase']}."
    if unscheduled := condition(pod, "PodScheduled", "False"):
        is_making_room = "nominatedNodeName" in status or "unbound immediate" in unscheduled.get(
            "message", ""
        )
        is_refused = unscheduled.get("reason") == "Unschedulable" and not is_making_room
        return (Loss.NO_CAPACITY, _words(unscheduled)) if is_refused else None
    failed_pulls = sum(it.get("count", 1) for it in events if "Failed to pull image" in it.get("message", ""))
    return _failure_to_start(state.get("waiting", {}), failed_pulls, is_overdue=is_late(pod, now))


def _loss_by_kubelet(status: Json) -> Loss | None:
    reason, message = status["reason"], status.get("message", "")
    if reason.startswith("OutOf") or reason in ("UnexpectedAdmissionError", "NodeAffinity"):
        return Loss.NO_CAPACITY
    if reason == "Evicted" and "exceed" in message and "limit" in message:  # The job's own limit.
        return None
    return Loss.INTERRUPTED


def _exit(terminated: Json) -> Trouble:
    log = terminated.get("message", "")
    if cause := why_bad_image(log):
        return Loss.BAD_IMAGE, cause
    if _CANNOT_RUN_SHELL.search(log):
        return Loss.BAD_IMAGE, sentence("The image cannot run /bin/sh", log)
    ending = f"The container exited with {terminated['exitCode']}"
    return None, sentence(ending, terminated.get("reason"), log.strip().rpartition("\n")[2])


def _failure_to_start(waiting: Json, failed_pulls: int, *, is_overdue: bool) -> Trouble | None:
    reason = waiting.get("reason")
    is_lasting = is_overdue and not 0 < failed_pulls < PULL_TRIES  # Without events, only the time tells.
    if reason in _HOPELESS_IMAGES:
        return Loss.BAD_IMAGE, _words(waiting)
    if reason in _PULL_FAILURES and (is_lasting or _REFUSED_PULL.search(waiting.get("message", ""))):
        return Loss.BAD_IMAGE, _words(waiting)
    if reason == "CreateContainerError" and _CANNOT_RUN_SHELL.search(waiting.get("message", "")):
        return Loss.BAD_IMAGE, _words(waiting)
    if reason in ("CreateContainerConfigError", "CreateContainerError", "CrashLoopBackOff") and is_overdue:
        return None, _words(waiting)
    return None


def _container_state(pod: Json) -> Json:
    """Of the pod's own container. A service mesh may have added others."""
    statuses = pod.get("status", {}).get("containerStatuses", ())
    return next((it.get("state", {}) for it in statuses if it["name"] == CONTAINER), {})


def _words(source: Json) -> str:
    return sentence(source.get("reason"), source.get("message"))
