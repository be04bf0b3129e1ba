"""Compute Engine. Each method of its API is served by the method of that name here, in snake case."""

import re
from urllib.parse import parse_qs
from uuid import UUID, uuid4

from tests.standins.clouds.base import HttpCloud
from tests.standins.clouds.gcp import identity
from tests.standins.clouds.gcp.capacity import Capacity
from tests.standins.clouds.gcp.discovery import read_call
from tests.standins.clouds.gcp.disks import Disks
from tests.standins.clouds.gcp.images import PUBLIC_IMAGES, Images
from tests.standins.clouds.gcp.instances import Instances
from tests.standins.clouds.gcp.networks import Networks
from tests.standins.clouds.gcp.operations import NO_CAPACITY, OVER_QUOTA, Operation, Operations
from tests.standins.clouds.gcp.wire import ROOT, Refusal, as_json, last, not_found, page, region_of, require

_ACTIONS = {
    "instances.insert": "launch",
    "instances.get": "find",
    "instances.delete": "terminate",
    "instances.aggregatedList": "list",
    "disks.aggregatedList": "list",
    "disks.insert": "create_volume",
    "instances.attachDisk": "attach",
    "instances.detachDisk": "detach",
    "disks.delete": "delete_volume",
}
_REFUSALS = {
    "no_capacity": (503, "ZONE_RESOURCE_POOL_EXHAUSTED", NO_CAPACITY[2]),
    "quota": (403, "quotaExceeded", OVER_QUOTA[2]),
    "auth": (403, "forbidden", "Required permission is missing."),
    "throttled": (403, "rateLimitExceeded", "Rate Limit Exceeded"),
    "fatal": (400, "invalid", "Invalid value for a field."),
    "server_error": (503, "backendError", "Internal error. Please try again or contact Google Support."),
}
# The IAM permissions of methods that are not simply named for them.
_VERBS = {"insert": "create", "aggregatedList": "list", "listUsable": "list", "wait": "get"}


class GcpCloud(Instances, Disks, Networks, Images, Capacity, Operations, HttpCloud):
    TYPE = "gcp"
    REGIONS = ("us-central1", "europe-west4")
    OTHER_REGION = "asia-east1"  # The project has it too, but neither the catalogue nor `config` does.
    SMALL = "e2-standard-2"
    GPU = "g2-standard-4"
    BIG = "a3-highgpu-8g"

    def __init__(self, hosts=None):
        super().__init__(hosts)
        self.project = f"test-{uuid4().hex[:16]}"  # Rate limits are by project.
        self.email = f"server@{self.project}.iam.gserviceaccount.com"
        self.service_accounts = {self.email}
        self.denied = set()  # Of (project, IAM permission).
        self.used_permissions = set()  # In this project.
        self.quotas = {}  # Limits by metric, the same in every region.
        self.unreachable = set()  # Zones and regions that aggregated lists leave out.
        self.page_size = 500
        self.hides_starting = False  # A starting machine shows only in its operation.
        self.doomed = {}  # By method, such as "instances.delete": the error of its next operation.
        self.public_address = lambda vm: vm.address
        self.requests = {}  # The body that made each machine, by its name.
        self.operations, self.detaching, self.routers = [], [], []
        self.data_disks, self.subnets, self.firewalls = {}, {}, {}
        self.images, self.policies, self.reservations = {}, {}, {}
        self._access_token = f"ya29.{uuid4().hex}"
        self._regions = (*self.REGIONS, self.OTHER_REGION)
        for region in self._regions:
            self.add_subnet("default", region, "default")
        for image in PUBLIC_IMAGES:
            self.add_image(*image)

    @property
    def config(self):
        return self._config(identity.KEY_ID)

    @property
    def wrong_config(self):
        return self._config("f" * 40)

    def _config(self, key_id):
        creds = {
            "type": "service_account",
            "data": identity.key_file(self.email, f"{self.url}/token", key_id),
        }
        return {"type": "gcp", "project_id": self.project, "regions": list(self.REGIONS), "creds": creds}

    @property
    def environment(self):
        return {"DSTACKD_GCP_ENDPOINT": self.url, "NO_GCE_CHECK": "true"}

    @classmethod
    def catalogue(cls):
        types = {
            cls.SMALL: (0.067, "2,8.0,0,,", ""),
            cls.GPU: (0.707, "4,16.0,1,L4,24.0", "nvidia"),
            cls.BIG: (88.49, "208,1872.0,8,H100,80.0", "nvidia"),
        }
        return [
            f"{name},{zone},{price * dearness * share:.4f},{hardware},{spot},,{vendor},,x86,{{}}"
            for name, (price, hardware, vendor) in types.items()
            for region, dearness in zip(cls.REGIONS, (1, 1.1), strict=True)
            for zone in cls.zones(region)
            for spot, share in ((False, 1), (True, 0.4))
        ]

    @staticmethod
    def zones(region):
        return [f"{region}-a", f"{region}-b"]

    def catch_up(self):
        with self.lock:
            self.finish_detaching()
            super().catch_up()

    def action_of(self, request):
        try:
            call = read_call(request)
        except Refusal:
            return "other"
        condition = call.query.get("filter", "")
        if call.name == "zoneOperations.list" and re.search("/instances/|clientOperationId =", condition):
            return "find"
        return _ACTIONS.get(call.name, "other")

    def refuse(self, request, how):
        if how in ("no_capacity", "quota") and self.action_of(request) == "launch":
            self.doomed["instances.insert"] = NO_CAPACITY if how == "no_capacity" else OVER_QUOTA
            response = self.serve(request)
            self.doomed.pop("instances.insert", None)
            return response
        return Refusal(*_REFUSALS[how]).response

    def serve(self, request):
        if request.path == "/token":
            return self._issue_token(request)
        try:
            call = read_call(request)
            self._admit(request, call)
            call.check()
            self._check_place(call)
            answer = self._repeated(call) or getattr(self, _snake_case(call.name))(call)
        except Refusal as refusal:
            return refusal.response
        if isinstance(answer, Operation):
            answer = answer.describe(is_new=True)
        call.check_answer(answer)
        return as_json(answer)

    def projects_get(self, call):
        return {"name": call.place["project"], "quotas": self._quotas(is_global=True)}

    def projects_test_iam_permissions(self, call):
        project = call.place["resource"]
        return {"permissions": [it for it in call.body["permissions"] if (project, it) not in self.denied]}

    def regions_list(self, call):
        regions = [
            {
                "name": region,
                "status": "UP",
                "zones": [f"{ROOT}projects/{self.project}/zones/{zone}" for zone in self.zones(region)],
                "quotas": self._quotas(is_global=False),
            }
            for region in self._regions
        ]
        return page(regions, call.query, self.page_size)

    def path_of(self, zone, collection, name):
        return f"projects/{self.project}/zones/{zone}/{collection}/{name}"

    def scope_of(self, call):
        level = next((f"{it}s/{call.place[it]}" for it in ("zone", "region") if it in call.place), "global")
        return f"projects/{call.place['project']}/{level}"

    def doom(self, call):
        return self.doomed.pop(call.name, None)

    def aggregated(self, call, items):
        def scope(place):
            return f"{'regions' if place in self._regions else 'zones'}/{place}"

        def place_of(item):
            return last(item.get("zone") or item["region"])

        answer = page(
            [it for it in items if place_of(it) not in self.unreachable], call.query, self.page_size
        )
        parts = {scope(place): {"warning": {"code": "UNREACHABLE"}} for place in self.unreachable}
        for item in answer["items"]:
            parts.setdefault(scope(place_of(item)), {}).setdefault(call.name.partition(".")[0], []).append(
                item
            )
        parts.setdefault(f"zones/{self.OTHER_REGION}-a", {"warning": {"code": "NO_RESULTS_ON_PAGE"}})
        return answer | {"items": parts, "unreachables": [scope(place) for place in self.unreachable]}

    def _quotas(self, *, is_global):
        here = (it for it in self.quotas.items() if it[0].endswith("_ALL_REGIONS") == is_global)
        return [{"metric": metric, "limit": limit} for metric, limit in here]

    def _issue_token(self, request):
        if identity.is_signed_by(self.email, parse_qs(request.body.decode())["assertion"][0]):
            return as_json({"access_token": self._access_token, "expires_in": 3599, "token_type": "Bearer"})
        return as_json({"error": "invalid_grant", "error_description": "Invalid JWT Signature."}, 400)

    def _admit(self, request, call):
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if token != self._access_token and not identity.is_signed_by(self.email, token):
            raise Refusal(401, "authError", "Request had invalid authentication credentials.")
        if project := call.place.get("project"):
            collection, verb = call.name.split(".")
            permission = f"compute.{collection}.{_VERBS.get(verb, verb)}"
            if (project, permission) in self.denied:
                raise Refusal(
                    403, "forbidden", f"Required '{permission}' permission for 'projects/{project}'"
                )
            if project == self.project:
                self.used_permissions.add(permission)

    def _check_place(self, call):
        project = call.place.get("project", self.project)
        if project != self.project and not any(
            f"projects/{project}/" in path for path in (*self.subnets, *self.images, *self.reservations)
        ):
            raise not_found(f"projects/{project}")
        if zone := call.place.get("zone"):
            require(
                region_of(zone) in self._regions and zone in self.zones(region_of(zone)), "zone", "unknown"
            )
        if region := call.place.get("region"):
            require(region in self._regions, "region", "unknown")

    def _repeated(self, call):
        if (request_id := call.query.get("requestId")) is None:
            return None
        is_uuid = re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", request_id)
        require(is_uuid and UUID(request_id).int, "requestId", "it must be a UUID other than zero")
        earlier = (it for it in self.operations if it.request_id == request_id)
        return next((it.describe() for it in earlier if it.scope == self.scope_of(call)), None)


def _snake_case(name):
    return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name).replace(".", "_")
