"""Pods and clusters. As at Runpod, a pod whose container fails is not shown as stopped."""

import json
from dataclasses import dataclass, field
from itertools import permutations
from pathlib import PurePosixPath
from uuid import uuid4

from tests.standins.clouds.base import Response, Vm, name_for
from tests.standins.clouds.runpod.rules import Logs, NewCluster, NewPod, PodPaging, Problem, require
from tests.standins.clouds.runpod.stock import SOLD_OUT


@dataclass
class Pod:
    vm: Vm
    asked: NewPod | NewCluster
    compute: dict
    data_centre: str | None
    cost: float
    status: str | None = None  # In place of the one that follows from the `vm`.
    uptime: int = 1
    has_public_port: bool = True
    log: list = field(default_factory=list)  # Of (source, line).


def new_id():
    return uuid4().hex[:14]


class Pods:
    def create_pod(self, body):
        asked = NewPod.read(body)
        require(bool(asked.gpu) != bool(asked.cpu), "exactly one of gpu or cpu must be set")
        if gpu := asked.gpu:
            require(gpu.id in self.KINDS, f"unknown GPU type {gpu.id}")
            kind = self.KINDS[gpu.id]
            require(gpu.min_vcpu_count_per_gpu <= kind.cpus, SOLD_OUT)
            require(gpu.min_ram_per_gpu <= kind.memory_gb, SOLD_OUT)
            instance_type, compute = gpu.id, {"gpu": {"id": gpu.id, "count": gpu.count}}
            places = self.places_with(gpu.id, cloud=asked.cloud, count=gpu.count, cuda=gpu.min_cuda_version)
            cost = self.price_of(gpu.id, asked.cloud) * gpu.count
        else:
            flavour, count = asked.cpu.id, asked.cpu.vcpu_count
            require(flavour == "cpu3g", f"unknown CPU flavor {flavour}")
            require(count.bit_count() == 1, "vcpuCount must be a power of two")
            require(asked.disk <= count * self.DISK_GB_PER_CPU, "container disk is too large")
            compute = {"cpu": {"id": flavour, "vcpuCount": count, "memory": count * self.GB_PER_CPU}}
            instance_type = f"{flavour}-{count}-{count * self.GB_PER_CPU}"
            places = self.places_with(instance_type, cloud=asked.cloud)
            cost = self.price_of(flavour, asked.cloud) * count
        place = self._admit(asked, instance_type, places)
        return self._show(self._add_pod(asked, instance_type, place, compute, cost))

    def create_cluster(self, body):
        asked, cluster_id = NewCluster.read(body), new_id()
        gpu_type, count = asked.compute.gpu_type_id, asked.compute.gpu_count_per_pod
        place = self._admit(asked, gpu_type, self.places_with(gpu_type, count=count, is_cluster=True))
        self.clusters[cluster_id] = asked
        compute, cost = {"gpu": {"id": gpu_type, "count": count}}, self.price_of(gpu_type, "SECURE") * count
        for rank in range(asked.compute.pod_count):
            vm = self._add_pod(asked, gpu_type, place, compute, cost * 1.25).vm
            vm.group, vm.rank, vm.name = cluster_id, rank, f"{asked.name}-pod-{rank}"
        return self._show_cluster(cluster_id)

    def list_pods(self, query):
        has_members = PodPaging.read(query).include_cluster_pods == "true"
        query.pop("includeClusterPods", None)
        pods = [self._show(pod) for pod in self._existing() if has_members or not pod.vm.group]
        return self.page("pods", pods, query)

    def list_clusters(self, query):
        return self.page("clusters", [self._show_cluster(it) for it in self.clusters], query)

    def list_members(self, query, cluster_id):
        require(cluster_id in self.clusters, "cluster not found", 404)
        return {"pods": [self._show(pod) for pod in reversed(self._existing(cluster_id))]}

    def get_pod(self, query, pod_id):
        return self._show(self._pod(pod_id), is_live=True)

    def stream_logs(self, query, pod_id):
        lines = self._pod(pod_id).log[::-1][: Logs.read(query).tail][::-1]
        events = (f"id: 1\ndata: {json.dumps({'source': it, 'line': line})}\n\n" for it, line in lines)
        return Response(200, "".join(events).encode(), {"Content-Type": "text/event-stream"})

    def delete_pod(self, query, pod_id):
        vm = self._pod(pod_id).vm
        require(not vm.group, "pod belongs to a cluster", 409)
        self.end(vm)

    def delete_cluster(self, query, cluster_id):
        require(self.clusters.pop(cluster_id, None), "cluster not found", 404)
        for pod in self._existing(cluster_id):
            self.end(pod.vm)

    def add_machine(self, tags):
        cpu, region = {"id": "cpu3g", "vcpuCount": 2}, self.REGIONS[0]
        body = {"name": name_for(tags), "image": "ubuntu", "cpu": cpu, "dataCenterIds": [region]}
        with self.lock:
            vm = self.pods[self.create_pod(json.dumps(body).encode())["id"]].vm
            vm.state = "running"
        return vm

    def fail_pull(self, vm):
        denial = f"pull access denied for {vm.image}, repository does not exist or may require 'docker login'"
        self.pods[vm.id].log += [
            ("system", f"error pulling image: Error response from daemon: {denial}"),
            ("system", f"error creating container: Error response from daemon: No such image: {vm.image}"),
        ]
        self.pods[vm.id].status = "STARTING"
        self.end(vm, "stopped")

    def exit(self, vm, status, output):
        self.pods[vm.id].log += [("container", line) for line in output.splitlines()]
        self.pods[vm.id].log.append(("system", f"start container for {vm.image}: begin"))
        self.pods[vm.id].status = "RUNNING"
        self.end(vm, "stopped")

    def _admit(self, asked, instance_type, places):
        """Return the region and the data centre."""
        require(self.balance is None or self.balance > 0, "insufficient balance", 402)
        require(instance_type not in self.closed_pools, "access denied", 403)
        require(not asked.registry or asked.registry in self.logins, "registry credential not found")
        mounts, centres = asked.mounts.network, [asked.data_center_ids]
        for mount in mounts:
            require(mount.volume_id in self.volumes, "network volume not found", 404)
            centres.append([self.volumes[mount.volume_id]["dataCenter"]])
        for one, other in permutations(mounts, 2):
            require(one.volume_id != other.volume_id, "a volume may be listed only once")
            require(not PurePosixPath(one.path).is_relative_to(other.path), "mount paths must not overlap")
        for region, centre in places.items():
            if all(centre in allowed for allowed in centres if allowed):
                return region, centre
        raise Problem(400, SOLD_OUT)

    def _add_pod(self, asked, instance_type, place, compute, cost):
        command = [*asked.entrypoint, *asked.cmd]
        script = command[2] if asked.entrypoint and command[:2] == ["/bin/sh", "-c"] else ""
        vm = Vm(new_id(), place[0], None, instance_type, False, {}, script, asked.disk, name=asked.name)
        vm.image, vm.maps_port = asked.image, True
        vm.volumes = {mount.volume_id: mount.path for mount in asked.mounts.network}
        vm.environment = {**asked.env, "RUNPOD_POD_ID": vm.id, "RUNPOD_API_KEY": f"rpa_pod{vm.id}"}
        if login := self.logins.get(asked.registry):
            vm.login = (login.username, login.password)
        self.vms.append(vm)
        self.pods[vm.id] = Pod(vm, asked, compute, place[1], cost, has_public_port="22/tcp" in asked.ports)
        return self.pods[vm.id]

    def _existing(self, cluster_id=None):
        pods = self.pods.values()
        return [it for it in pods if it.vm.state != "gone" and cluster_id in (None, it.vm.group)]

    def _pod(self, pod_id):
        require(pod_id in self.pods and self.pods[pod_id].vm.state != "gone", "pod not found", 404)
        return self.pods[pod_id]

    def _show(self, pod, *, is_live=False):
        """Only a pod that is asked for by its id has its runtime and its direct address."""
        vm = pod.vm
        status = pod.status or {"starting": "PROVISIONING", "running": "RUNNING"}.get(vm.state, "EXITED")
        is_placed, is_up = status != "PROVISIONING", is_live and status == "RUNNING"
        direct = {"host": vm.address, "port": vm.port, "username": "root"}
        shown = {
            "id": vm.id,
            "name": vm.name,
            "status": status,
            "image": vm.image,
            "env": pod.asked.env,
            "registry": pod.asked.registry,
            "cloud": getattr(pod.asked, "cloud", "SECURE"),
            "dataCenterId": pod.data_centre if is_placed else None,
            "cost": pod.cost,
            "runtime": {"uptime": pod.uptime} if is_up else None,
            "ssh": {"proxy": None, "direct": direct if is_up and pod.has_public_port else None},
            **pod.compute,
        }
        if vm.group:
            shown["cluster"] = {"id": vm.group, "rank": vm.rank if is_placed else None}
            if vm.address and self.has_overlay:
                shown["cluster"]["ip"] = vm.address
        return shown

    def _show_cluster(self, cluster_id):
        asked, pods = self.clusters[cluster_id], [self._show(it) for it in self._existing(cluster_id)]
        statuses = [pod["status"] for pod in pods]
        return {
            "id": cluster_id,
            "name": asked.name,
            "type": asked.type,
            "compute": asked.compute.model_dump(by_alias=True),
            "pods": {"total": len(pods), "byStatus": {it: statuses.count(it) for it in statuses}},
            **({"dataCenterId": pods[0]["dataCenterId"]} if pods and pods[0]["dataCenterId"] else {}),
        }
