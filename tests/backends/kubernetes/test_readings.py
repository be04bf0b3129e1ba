"""What quantities, labels and statuses mean. No cluster is needed."""

import json
from datetime import UTC, datetime

from backends.kubernetes.amounts import requests_of, thousandths
from backends.kubernetes.gpus import identify
from backends.kubernetes.manifests import docker_config
from backends.kubernetes.states import machine_of, trace_of
from backends.protocol import Loss, RegistryLogin
from backends.resources import GpuVendor

NOW = datetime(2026, 1, 1, 12, tzinfo=UTC)
LONG_AGO = "2026-01-01T11:56:00Z"


def test_quantities_are_read_in_every_notation():
    expected = {
        "2": 2000,
        "1500m": 1500,
        "0.5": 500,
        "1n": 1,
        "1e3": 10**6,
        "1k": 10**6,
        "1Ki": 1024000,
        "1E": 10**21,
    }
    assert {text: thousandths(text) for text in expected} == expected


def test_a_pod_holds_what_the_scheduler_counts():
    def cpus(*containers, init=(), **spec):
        spec |= {"containers": [asking(it) for it in containers], "initContainers": init}
        return requests_of({"spec": spec})["cpu"] / 1000

    def asking(cpu, **fields):
        return {"resources": {"requests": {"cpu": str(cpu)}}, **fields}

    sidecar = asking(2, restartPolicy="Always")
    assert cpus(1, 2) == 3
    assert cpus(1, 2, init=[asking(4), asking(5)]) == 5
    assert cpus(1, init=[sidecar]) == 3
    assert cpus(1, init=[sidecar, asking(4)]) == 6
    assert cpus(1, init=[asking(4), sidecar]) == 4
    assert cpus(1, overhead={"cpu": "250m"}) == 1.25
    assert cpus(1, **asking(8)) == 8


def test_gpus_get_the_names_and_sizes_that_users_write():
    def nvidia(product, mib=""):
        return GpuVendor.NVIDIA, {"nvidia.com/gpu.product": product, "nvidia.com/gpu.memory": str(mib)}

    cases = [
        (nvidia("Tesla-T4", 15360), ("T4", 16, (7, 5))),
        (nvidia("NVIDIA-A10G", 23028), ("A10G", 24, (8, 6))),
        (nvidia("NVIDIA-A100-SXM4-80GB"), ("A100", 80, (8, 0))),
        (nvidia("A100-SXM4-40GB-MIG-1g.5gb", 4864), ("A100", 5, (8, 0))),
        (nvidia("NVIDIA-H100-NVL", 95830), ("H100", 94, (9, 0))),
        (nvidia("NVIDIA-L40S-SHARED", 46068), ("L40S", 48, (8, 9))),
        (nvidia("NVIDIA-GH200-480GB", 97871), ("GH200", 96, (9, 0))),
        (nvidia("NVIDIA-GeForce-RTX-3090-Ti", 24564), ("RTX3090Ti", 24, (8, 6))),
        (nvidia("NVIDIA-RTX-6000-Ada-Generation", 49140), ("RTX6000Ada", 48, (8, 9))),
        (nvidia("NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition", 97887), ("RTXPRO6000", 96, (12, 0))),
        (nvidia("NVIDIA-TITAN-V", 12288), ("TITANV", 12, None)),
        ((GpuVendor.NVIDIA, {"cloud.google.com/gke-accelerator": "nvidia-tesla-a100"}), ("A100", 40, (8, 0))),
        ((GpuVendor.NVIDIA, {}), ("unknown", 0, None)),
        ((GpuVendor.AMD, {"beta.amd.com/gpu.device-id.74b5": "4"}), ("MI300X", 192, None)),
        (
            (GpuVendor.AMD, {"amd.com/gpu.device-id": "744c", "amd.com/gpu.vram": "24G"}),
            ("unknown", 24, None),
        ),
        (
            (GpuVendor.AMD, {f"beta.amd.com/gpu.device-id.{it}": "1" for it in ("738c", "740f")}),
            ("unknown", 0, None),
        ),
    ]
    for (vendor, labels), expected in cases:
        gpu = (model := identify(vendor, labels)).gpu
        assert (gpu.name, gpu.memory_mib // 1024, gpu.compute_capability) == expected, labels
        assert model.selector.items() <= labels.items()
        assert bool(model.selector) == bool(gpu.memory_mib)


def test_a_login_is_filed_under_the_registry_of_its_image():
    hub = "https://index.docker.io/v1/"
    expected = {
        "python:3.12": hub,
        "team/x": hub,
        "docker.io/team/x": hub,
        "ghcr.io/a/b": "ghcr.io",
        "lab:5000/x": "lab:5000",
    }
    for image, registry in expected.items():
        assert json.loads(docker_config(image, RegistryLogin("a", "b"))) == {
            "auths": {registry: {"auth": "YTpi"}}
        }


def container(phase, **state):
    mesh = {"name": "istio-proxy", "state": {"running": {}}}
    return {
        "phase": phase,
        "podIP": "10.0.0.1",
        "containerStatuses": [mesh, {"name": "main", "state": state}],
    }


def waiting(reason, message=""):
    return container("Pending", waiting={"reason": reason, "message": message})


def exited(code, reason, message=""):
    return container("Failed", terminated={"exitCode": code, "reason": reason, "message": message})


def unscheduled(message, reason="Unschedulable"):
    return {"conditions": [{"type": "PodScheduled", "status": "False", "reason": reason, "message": message}]}


def failed(reason, message):
    return exited(137, "Error") | {"reason": reason, "message": message}


PREEMPTED = {
    "conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]
}
NO_SHELL = 'runc create failed: exec: "/bin/sh": stat /bin/sh: no such file or directory: unknown'
HICCUP = waiting("ErrImagePull", "dial tcp: i/o timeout")
STATUSES = {
    "new": ({"phase": "Pending"}, "starting", None, ""),
    "gated": (unscheduled("blocked", "SchedulingGated"), "starting", None, ""),
    "full": (unscheduled("0/2 nodes"), "stopped", Loss.NO_CAPACITY, "Unschedulable: 0/2 nodes."),
    "preempting": (unscheduled("0/2 nodes") | {"nominatedNodeName": "a"}, "starting", None, "0/2 nodes"),
    "unbound": (unscheduled("pod has unbound immediate PersistentVolumeClaims"), "starting", None, "unbound"),
    "pulling": (waiting("ContainerCreating"), "starting", None, "ContainerCreating"),
    "a hiccup": (HICCUP, "starting", None, "i/o timeout"),
    "a lasting one": (HICCUP | {"startTime": LONG_AGO}, "stopped", Loss.BAD_IMAGE, "i/o timeout"),
    "no login": (waiting("ImagePullBackOff", "401 Unauthorized"), "stopped", Loss.BAD_IMAGE, "401"),
    "no name": (waiting("InvalidImageName"), "stopped", Loss.BAD_IMAGE, "InvalidImageName"),
    "no shell": (exited(128, "StartError", NO_SHELL), "stopped", Loss.BAD_IMAGE, "cannot run /bin/sh"),
    "for Arm": (exited(255, "Error", "exec /bin/sh: exec format error"), "stopped", Loss.BAD_IMAGE, "format"),
    "up": (container("Running", running={}), "running", None, ""),
    "to be preempted": (container("Running", running={}) | PREEMPTED, "running", None, ""),
    "preempted": (exited(143, "Error") | PREEMPTED, "stopped", Loss.INTERRUPTED, "PreemptionByScheduler"),
    "evicted": (
        failed("Evicted", "The node was low"),
        "stopped",
        Loss.INTERRUPTED,
        "Evicted: The node was low.",
    ),
    "greedy": (
        failed("Evicted", "usage exceeds the total limit of containers"),
        "stopped",
        None,
        "total limit",
    ),
    "turned away": (failed("OutOfcpu", "Pod was rejected"), "stopped", Loss.NO_CAPACITY, "OutOfcpu"),
    "out of memory": (exited(137, "OOMKilled"), "stopped", None, "exited with 137: OOMKilled"),
}


def test_a_status_gives_the_state_the_loss_and_the_clusters_words():
    for case, (status, state, loss, words) in STATUSES.items():
        machine = machine_of({"metadata": {"name": "x"}, "status": status}, NOW)
        assert (machine.state, machine.loss, words in machine.message) == (state, loss, True), case
    leaving = {"name": "x", "deletionTimestamp": LONG_AGO}
    machine = machine_of({"metadata": leaving, "status": container("Running", running={}) | PREEMPTED}, NOW)
    assert (machine.state, machine.loss) == ("leaving", Loss.INTERRUPTED)


def test_events_say_how_often_a_late_pod_has_failed_and_what_it_waits_for():
    def late(status, *events):
        pod = {"metadata": {"name": "x"}, "status": status | {"startTime": LONG_AGO}}
        machine = machine_of(pod, NOW, events)
        return machine.state, machine.message

    failure = {"reason": "Failed", "message": 'Failed to pull image "big": unexpected EOF'}
    assert late(HICCUP, failure, failure) == ("starting", "ErrImagePull: dial tcp: i/o timeout.")
    assert late(HICCUP, failure, failure | {"count": 2})[0] == "stopped"
    stuck = {"reason": "FailedMount", "message": "no such share", "lastTimestamp": LONG_AGO}
    placed = {"reason": "Scheduled", "lastTimestamp": None}
    assert late(waiting("ContainerCreating"), placed, stuck) == ("starting", "FailedMount: no such share.")


def test_a_pod_that_was_taken_away_is_interrupted_unless_it_passed_its_own_limit():
    def trace(**messages):
        machine = trace_of("x", [{"reason": reason, "message": text} for reason, text in messages.items()])
        return machine and (machine.loss, machine.message)

    assert trace(Started="") is None
    assert trace(Killing="Stopping") == (Loss.INTERRUPTED, "The pod was deleted, as by a drain of its node.")
    assert trace(Killing="Stopping", Preempted="by 7") == (Loss.INTERRUPTED, "Preempted: by 7.")
    assert trace(NodeNotReady="Node is not ready")[0] is Loss.INTERRUPTED
    assert trace(Killing="Stopping", Evicted="usage exceeds the limit")[0] is None
