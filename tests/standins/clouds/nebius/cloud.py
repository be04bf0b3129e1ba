"""A stand-in for Nebius: one tenant, with a project in each region, behind gRPC."""

import json
import re
from copy import deepcopy
from uuid import uuid4

from tests.standins.clouds.base import Cloud, Vm
from tests.standins.clouds.nebius.identity import Identity, creds_of
from tests.standins.clouds.nebius.instances import IMAGE_FAMILY, Instances
from tests.standins.clouds.nebius.store import Store, id_of, page_of
from tests.standins.clouds.nebius.wire import (
    Refusal,
    Server,
    denied,
    invalid,
    no_capacity,
    not_found,
    over_quota,
)

_ACTIONS = {
    "Instance.Create": "launch",
    "Instance.GetByName": "find",
    "Instance.Delete": "terminate",
    "Instance.List": "list",
}
_DEPRECATED = ("nebius.iam.v1.ProjectService", "nebius.iam.v1.TenantService")


class NebiusCloud(Cloud):
    TYPE = "nebius"
    REGIONS = ("eu-north1", "us-central1")
    SMALL, GPU, BIG = "cpu-e2 2vcpu-8gb", "gpu-l40s-a 1gpu-8vcpu-32gb", "gpu-h100-sxm 8gpu-128vcpu-1600gb"
    FABRICS = {"eu-north1": ["fabric-2", "fabric-3"], "us-central1": ["us-central1-a"]}
    # Price, CPUs, memory, and the count, name and memory of the GPUs.
    TYPES = {
        SMALL: (0.05, 2, 8, 0, "", ""),
        GPU: (1.55, 8, 32, 1, "L40S", 24),
        BIG: (23.6, 128, 1600, 8, "H100", 80),
    }

    def __init__(self, hosts=None):
        super().__init__(hosts)
        self.store, self.identity = Store(), Identity()
        self.instances = Instances(self)
        self.roles = {}  # By a project's or the tenant's id: "viewer" or None, in place of "editor".
        self.spot_price = 0.5  # For one GPU.
        self.deletion_failure = None  # A `Refusal` that the deletions of instances end with.
        self.keys = {}  # By its idempotency key, a request and its operation.
        self.pending = []  # What `catch_up` has still to do.
        self.tenant_id = id_of(self.store.add("Tenant", "", "lab"))
        self.projects = {region: self.add_project(region, f"default-{region}") for region in self.REGIONS}
        self._server = Server(self.answer)
        self.url = self._server.url

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop()

    @property
    def config(self):
        return {"type": "nebius", "regions": list(self.REGIONS), "creds": creds_of("robot")}

    @property
    def wrong_config(self):
        return self.config | {"creds": creds_of("stranger")}

    @property
    def environment(self):
        return {"DSTACKD_NEBIUS_ENDPOINT": self.url}

    @classmethod
    def catalogue(cls):
        lines = []
        for markup, region in enumerate(cls.REGIONS, 10):
            for name, (price, *hardware) in cls.TYPES.items():
                for spot in (False, True):
                    data = {
                        "fabrics": cls.FABRICS[region] if name == cls.BIG else [],
                        "is_preemptible_flat_rate": spot and name == cls.GPU,
                    }
                    quoted = json.dumps(data).replace('"', '""')
                    cells = [name, region, round(price * markup / (20 if spot else 10), 4), *hardware, spot]
                    lines.append(
                        f'{",".join(map(str, cells))},,{"nvidia" if hardware[2] else ""},,x86,"{quoted}"'
                    )
        return lines

    def add_project(self, region, name, state="ACTIVE"):
        """Return its id. Unlike the real ones, its CPU platform takes preemptible machines too."""
        add = self.store.add
        project = add(
            "Project", self.tenant_id, name, spec={"region": region}, status={"project_state": state}
        )
        add("Subnet", id_of(project), "default-subnet-x1y2")
        for instance_type, (*_, gpu, _) in self.TYPES.items():
            platform, preset = instance_type.split()
            spec = {
                "presets": [{"name": preset, "allow_gpu_clustering": instance_type == self.BIG}],
                "gpu_count_quota_type": gpu and f"compute.instance.gpu.{gpu.lower()}",
            }
            add("Platform", id_of(project), platform, spec=spec, status={"allowed_for_preemptibles": True})
        return id_of(project)

    def add_quota(self, holder_id, name, limit):
        """In the first region. None: listed without a limit."""
        self.store.add("QuotaAllowance", holder_id, name, spec={"region": self.REGIONS[0], "limit": limit})

    def add_machine(self, tags, project_id=None):
        with self.lock:
            spec = {"resources": dict(zip(("platform", "preset"), self.SMALL.split(), strict=True))}
            project_id = project_id or self.projects[self.REGIONS[0]]
            instance = self.store.add("Instance", project_id, f"vm-{uuid4().hex}", labels=tags, spec=spec)
            vm = Vm(id_of(instance), self.REGIONS[0], None, self.SMALL, False, tags, "", 40, state="running")
            self.vms.append(vm)
            return vm

    def placement_groups(self):
        return [it["metadata"]["name"] for it in self.store.of["GpuCluster"].values()]

    def leftovers(self):
        return list(self.store.of["Disk"])

    def boot(self, vm):
        cluster = self.store.get("Instance", vm.id)["spec"].get("gpu_cluster")
        fabric = cluster and self.store.get("GpuCluster", cluster["id"])["spec"]["infiniband_fabric"]
        if any((place, vm.instance_type) in self.sold_out for place in (vm.region, fabric)):
            self.run_out_after_accepting(vm)
        else:
            super().boot(vm)
            self.store.finish(vm.id)

    def catch_up(self):
        with self.lock:
            super().catch_up()
            while self.pending:
                self.pending.pop(0)()

    def end(self, vm, state="gone"):
        with self.lock:
            super().end(vm, state)
            if state == "stopped":
                vm.address = None
            if state == "gone":
                self.instances.forget(vm)

    def interrupt(self, vm):
        self.end(vm, "stopped")

    def run_out_after_accepting(self, vm):
        with self.lock:
            self.store.finish(vm.id, no_capacity())
            self.end(vm, "stopped")

    def action_of(self, call):
        is_probe = call.name == "Instance.Create" and "spec" not in call.body
        return "other" if is_probe else _ACTIONS.get(call.name, "other")

    def refuse(self, call, how):
        too_many = {"too_many_requests": {"violation": "requests per second"}, "retry_type": "CALL"}
        return {
            "no_capacity": no_capacity(),
            "quota": over_quota("compute.instance.count", 12, 13),
            "auth": denied(self.projects[self.REGIONS[0]]),
            "throttled": Refusal("RESOURCE_EXHAUSTED", "Too many requests", **too_many),
            "fatal": invalid("spec", "is not acceptable"),
            "server_error": Refusal("INTERNAL", "Internal error", internal_error={}, retry_type="CALL"),
        }[how]

    def serve(self, call):
        try:
            return deepcopy(self._serve(call))
        except Refusal as refusal:
            return refusal

    def _serve(self, call):
        if call.name == "TokenExchange.Exchange":
            return self.identity.exchange(call.body)
        self.identity.authenticate(call.headers)
        if call.service in _DEPRECATED:
            raise Refusal("UNIMPLEMENTED", "Use the v2 API")
        kind, body = call.name.partition(".")[0], call.body
        is_change = call.method in ("Create", "Delete")
        self._authorize(kind, body, is_change)
        if not is_change:
            return self._read(kind, call.method, body)
        if not re.fullmatch("[-A-Za-z0-9]{16,}", key := call.headers.get("x-idempotency-key", uuid4().hex)):
            raise invalid("x-idempotency-key", "is malformed")
        if key not in self.keys:
            self.keys[key] = body, self._change(kind, call)
        first_body, operation = self.keys[key]
        if first_body != body:
            raise invalid("x-idempotency-key", "was used for another request")
        return operation

    def _authorize(self, kind, body, is_change):
        holder_id = body.get("metadata", body).get("parent_id")
        if "id" in body:
            holder_id = (
                body["id"] if kind == "Project" else self.store.get(kind, body["id"])["metadata"]["parent_id"]
            )
        if self.roles.get(holder_id, "editor") not in ("editor", "editor" if is_change else "viewer"):
            raise denied(holder_id)

    def _read(self, kind, method, body):
        store, operations = self.store, self.store.operations[::-1]
        match kind, method:
            case "Operation", "List":
                return page_of(
                    [it for _, it in operations if it["resource_id"] == body["resource_id"]],
                    body,
                    "operations",
                )
            case "Instance", "ListOperationsByParent":
                mine = [it for project_id, it in operations if project_id == body["parent_id"]]
                return page_of(
                    [it for it in mine if it["resource_id"].startswith("instance")], body, "operations"
                )
            case "Image", "GetLatestByFamily" if body["image_family"] == IMAGE_FAMILY:
                return {"metadata": {"name": f"{IMAGE_FAMILY}.0.2.711"}}
            case _, "List":
                return page_of(
                    [self._shown(kind, it) for it in store.under(kind, body.get("parent_id", ""))], body
                )
            case _, "Get":
                return self._shown(kind, store.get(kind, body["id"]))
            case _, "GetByName" if found := store.find(kind, body["parent_id"], body["name"]):
                return self._shown(kind, found)
        raise not_found(kind)

    def _shown(self, kind, resource):
        if kind == "Instance":
            return self.instances.shown(resource)
        if kind == "GpuCluster":
            resource["status"]["instances"] = self._users("gpu_cluster", resource)
        if kind == "PricingPolicy":
            is_enough = float(resource["spec"]["pricing"]["max_price_v1"]["max_price"]) >= self.spot_price
            resource["status"] |= {
                "running_vm_count": len(self._users("spot_pricing_policy", resource)),
                "scheduling_state": f"SCHEDULING_STATE_{'ALLOWED' if is_enough else 'BLOCKED'}",
            }
        return resource

    def _users(self, field, resource):
        instances = self.store.of["Instance"].values()
        return [id_of(it) for it in instances if it["spec"].get(field) == {"id": id_of(resource)}]

    def _change(self, kind, call):
        if kind == "Instance":
            return self.instances.create(call) if call.method == "Create" else self.instances.delete(call)
        resource, complete = (self._create if call.method == "Create" else self._delete)(kind, call.body)
        self.pending += [complete, lambda: self.store.finish(id_of(resource))]
        return self.store.begin(resource, call)

    def _create(self, kind, body):
        metadata, spec = body["metadata"], body["spec"]
        if kind == "GpuCluster":
            region = self.store.get("Project", metadata["parent_id"])["spec"]["region"]
            if spec["infiniband_fabric"] not in self.FABRICS[region]:
                raise invalid("spec.infiniband_fabric", "no such fabric")
            status, ready = {"reconciling": True}, {"reconciling": False}
        else:
            if spec["compute_instance_spec"]["v1"]["platform"] != self.BIG.split()[0]:
                raise invalid("spec.compute_instance_spec", "the platform has no spot price")
            if not re.fullmatch(r"\d+(\.\d{1,3})?", spec["pricing"]["max_price_v1"]["max_price"]):
                raise invalid("spec.pricing", "has more than three decimals")
            status, ready = {"state": "STATE_CREATING"}, {"state": "STATE_ACTIVE"}
        resource = self.store.add(kind, **metadata, spec=spec, status=status)
        return resource, lambda: resource["status"].update(ready)

    def _delete(self, kind, body):
        resource = self._shown(kind, self.store.get(kind, body["id"]))
        status = resource["status"]
        if status.get("instances") or status.get("running_vm_count") or status.get("managed_by"):
            raise Refusal("FAILED_PRECONDITION", f"{body['id']} is in use")
        if kind == "Disk":
            status["state"] = "DELETING"
        return resource, lambda: self.store.of[kind].pop(body["id"], None)
