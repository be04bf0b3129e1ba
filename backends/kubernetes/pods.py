"""A job's pod, from its launch to its end. Its name is the idempotency key."""

from dataclasses import replace
from datetime import UTC, datetime

from backends.errors import BackendError, Throttled, Unsure
from backends.kubernetes.cluster import Cluster
from backends.kubernetes.jump import JumpPod
from backends.kubernetes.manifests import GATE, SSH_PORT, pull_secret
from backends.kubernetes.states import is_late, machine_of, trace_of
from backends.protocol import Json, Machine, MachineState, Ticket

DOCKER_CONFIG = "docker_config"  # Among a ticket's secrets.


class Pod:
    def __init__(self, cluster: Cluster, jump: JumpPod, ticket: Ticket) -> None:
        self._cluster, self._api, self._jump, self._ticket = cluster, cluster.api, jump, ticket
        self._name = ticket.request["metadata"]["name"]
        self._path = cluster.path("pods", self._name)

    def launch(self) -> Machine:
        return self._advance(self._api.create(self._cluster.path("pods"), self._ticket.request))

    def find(self) -> Machine | None:
        pod = self._api.get(self._path)
        return self._advance(pod) if pod else trace_of(self._name, self._events())

    def terminate(self) -> Machine | None:
        self._api.delete(self._path)
        if "imagePullSecrets" in self._ticket.request["spec"]:
            self._api.delete(self._cluster.path("secrets", self._name))
        pod = self._api.get(self._path)
        return None if pod is None else machine_of(pod, datetime.now(UTC))

    def _advance(self, pod: Json) -> Machine:
        """Every look finishes what a launch that was cut short has left undone."""
        now = datetime.now(UTC)
        machine = machine_of(pod, now, self._events() if is_late(pod, now) else ())
        if machine.state is MachineState.STARTING and GATE in pod["spec"].get("schedulingGates", ()):
            try:
                self._release(pod)
            except (Throttled, Unsure):
                raise
            except BackendError as refusal:
                return Machine(self._name, MachineState.STOPPED, message=f"It got no pull secret. {refusal}")
        if machine.state is MachineState.RUNNING and (jump := self._jump.provide()):
            return replace(machine, hostname=machine.internal_address, port=SSH_PORT, jump=jump)
        return machine

    def _release(self, pod: Json) -> None:
        """The secret comes second, so that it never exists without the pod that owns it."""
        self._api.create(self._cluster.path("secrets"), pull_secret(pod, self._ticket.secrets[DOCKER_CONFIG]))
        pod["spec"]["schedulingGates"].remove(GATE)
        self._api.call("PUT", self._path, pod)

    def _events(self) -> list[Json]:
        about = f"involvedObject.kind=Pod,involvedObject.name={self._name}"
        return list(self._api.items(self._cluster.path("events"), fieldSelector=about))
