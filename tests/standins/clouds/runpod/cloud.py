"""Runpod's REST API v2."""

import json
import re
from urllib.parse import parse_qsl, urlsplit
from uuid import uuid4

from tests.standins.clouds.base import HttpCloud, Response, name_for
from tests.standins.clouds.runpod.pods import Pods, new_id
from tests.standins.clouds.runpod.rules import NewLogin, NewVolume, Paging, Problem, require
from tests.standins.clouds.runpod.stock import SOLD_OUT, Stock

# The method that serves a request, its scope, and its action.
_ROUTES = {
    "GET /account": ("get_account", "account", "other"),
    "GET /billing/balance": ("get_balance", "billing", "other"),
    "GET /catalog/gpus": ("list_gpus", "catalog", "other"),
    "GET /catalog/cpus": ("list_cpus", "catalog", "other"),
    "GET /catalog/datacenters": ("list_data_centres", "catalog", "other"),
    "GET /pods": ("list_pods", "pods", "find"),
    "POST /pods": ("create_pod", "pods", "launch"),
    "GET /pods/ID": ("get_pod", "pods", "find"),
    "GET /pods/ID/logs": ("stream_logs", "pods", "other"),
    "DELETE /pods/ID": ("delete_pod", "pods", "terminate"),
    "GET /clusters": ("list_clusters", "clusters", "find"),
    "POST /clusters": ("create_cluster", "clusters", "launch"),
    "GET /clusters/ID/pods": ("list_members", "clusters", "find"),
    "DELETE /clusters/ID": ("delete_cluster", "clusters", "terminate"),
    "GET /registries": ("list_logins", "secrets", "other"),
    "POST /registries": ("create_login", "secrets", "other"),
    "DELETE /registries/ID": ("delete_login", "secrets", "other"),
    "GET /network-volumes": ("list_volumes", "volumes", "other"),
    "POST /network-volumes": ("create_volume", "volumes", "create_volume"),
    "DELETE /network-volumes/ID": ("delete_volume", "volumes", "delete_volume"),
}
_REFUSALS = {
    "no_capacity": (400, SOLD_OUT),
    "quota": (402, "insufficient balance"),
    "auth": (401, "invalid bearer token"),
    "throttled": (429, "rate limit exceeded for the minute window", (), {"Retry-After": 1}),
    "fatal": (422, "Request validation failed."),
    "server_error": (502, "upstream failed"),
}


class RunpodCloud(Pods, Stock, HttpCloud):
    TYPE = "runpod"

    def __init__(self, hosts=None):
        super().__init__(hosts)
        self.key = f"rpa_{uuid4().hex}"
        self.denied = set()  # Of the key's scopes, such as "pods:write".
        self.closed_pools = set()  # Of instance types.
        self.balance = 100.0  # None: it is billed afterwards.
        self.dearness = 1  # How prices have moved since the catalogue was made.
        self.most_free = 8  # GPUs on one host.
        self.page_size = 1000
        self.calls_left = 7200  # Of an hour that is always half over.
        self.has_overlay = True  # A cluster's members have their private addresses.
        self.pods, self.clusters, self.logins, self.volumes = {}, {}, {}, {}

    @property
    def config(self):
        creds = {"type": "api_key", "api_key": self.key}
        return {"type": "runpod", "regions": list(self.REGIONS), "creds": creds}

    @property
    def wrong_config(self):
        return self.config | {"creds": {"type": "api_key", "api_key": "rpa_revoked"}}

    @property
    def environment(self):
        return {"DSTACKD_RUNPOD_ENDPOINT": f"{self.url}/v2"}

    def action_of(self, request):
        if "includeClusterPods" in request.path:
            return "list"
        route, ids = _route(request)
        is_probe = ids and not re.fullmatch("[0-9a-f]+", ids[0])  # Of the key's scopes.
        return route[2] if route and not is_probe else "other"

    def refuse(self, request, how):
        return Problem(*_REFUSALS[how]).response

    def serve(self, request):
        try:
            content = self._dispatch(request)
        except Problem as problem:
            return problem.response
        if content is None or isinstance(content, Response):
            return content or Response(204, b"")
        status = 201 if request.method == "POST" else 200
        headers = {
            "Content-Type": "application/json",
            "ratelimit-policy": '"minute";q=180;w=60, "hour";q=7200;w=3600',
            "ratelimit": f'"minute";r=1;t=59, "hour";r={self.calls_left};t=1800',
        }
        return Response(status, json.dumps(content).encode(), headers)

    def _dispatch(self, request):
        require(request.headers.get("authorization") == f"Bearer {self.key}", "invalid bearer token", 401)
        route, ids = _route(request)
        require(route, "no such path", 404)
        scope = f"{route[1]}:{'read' if request.method == 'GET' else 'write'}"
        require(scope not in self.denied, f"this API key does not grant {scope}", 403)
        if request.method != "POST":
            require(not request.body, "this request takes no body", 422)
            return getattr(self, route[0])(dict(parse_qsl(urlsplit(request.path).query)), *ids)
        require(request.headers.get("content-type") == "application/json", "the body must be JSON")
        require(len(request.body) <= 102400, "Request body exceeds the 102400 byte limit.", 413)
        return getattr(self, route[0])(request.body)

    def page(self, key, things, query):
        asked = Paging.read(query)
        start = int(asked.cursor.removeprefix("after-"))
        end = start + min(asked.limit, self.page_size)
        has_next = end < len(things)
        pagination = {"hasNextPage": has_next, "nextCursor": f"after-{end}" if has_next else None}
        return {key: things[::-1][start:end], "pagination": pagination}

    def get_account(self, query):
        return {"id": f"user_{self._server.server_port}", "email": None}

    def get_balance(self, query):
        mode = "POSTPAID" if self.balance is None else "PREPAID"
        return {"balanceAmount": self.balance or 0, "billingMode": mode}

    def list_logins(self, query):
        require(not query, "this list has no pages", 422)
        return {"registries": [{"id": it, "name": login.name} for it, login in self.logins.items()]}

    def create_login(self, body):
        login_id, login = new_id(), NewLogin.read(body)
        self.logins[login_id] = login
        return {"id": login_id, "name": login.name}

    def delete_login(self, query, login_id):
        require(all(pod.asked.registry != login_id for pod in self._existing()), "it is in use by a pod")
        require(self.logins.pop(login_id, None), "Registry auth not found")

    def list_volumes(self, query):
        return self.page("networkVolumes", list(self.volumes.values()), query)

    def create_volume(self, body):
        asked, volume_id = NewVolume.read(body), new_id()
        require(asked.data_center in self.REGIONS, "the data center has no network volumes")
        require(self.balance is None or self.balance > 0, "insufficient balance", 402)
        self.volumes[volume_id] = {"id": volume_id, **asked.model_dump(by_alias=True)}
        return self.volumes[volume_id]

    def delete_volume(self, query, volume_id):
        require(all(volume_id not in vm.volumes for vm in self.machines()), "a pod has the volume mounted")
        require(self.volumes.pop(volume_id, None), "network volume not found", 404)

    def add_disk(self, zone, size_gb, tags=None):
        """Runpod has no zones: this takes a region in place of one."""
        body = {"name": name_for(tags or {}), "size": size_gb, "dataCenter": zone or self.REGIONS[0]}
        with self.lock:
            return self.create_volume(json.dumps(body).encode())["id"]

    def disks(self):
        return list(self.volumes)

    def leftovers(self):
        return [*self.logins, *self.clusters]


def _route(request):
    for pattern, route in _ROUTES.items():
        expression = pattern.replace(" ", " /v2").replace("ID", "([^/]+)")
        if found := re.fullmatch(expression, f"{request.method} {urlsplit(request.path).path}"):
            return route, found.groups()
    return None, ()
