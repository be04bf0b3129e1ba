"""A stand-in for Vast.ai's REST API."""

import json
import re
import time
from base64 import urlsafe_b64encode
from unittest.mock import patch
from urllib.parse import parse_qsl, urlsplit
from uuid import uuid4

from backends.pacing import RateLimit
from backends.vastai.api import LIMITS
from tests.standins.clouds.base import HttpCloud, Response, Vm, name_for
from tests.standins.clouds.vastai import renting
from tests.standins.clouds.vastai.market import Market
from tests.standins.clouds.vastai.wire import Refusal, answer, require, select

ROUTES = {  # Each with its handler, and the permission that it needs.
    r"GET /api/v0/users/current/": ("user", "user_read"),
    r"POST /api/v0/bundles/": ("search", "misc"),
    r"PUT /api/v0/asks/(\d+)/": ("rent", "instance_write"),
    r"GET /api/v1/instances/": ("list", "instance_read"),
    r"PUT /api/v0/instances/request_logs/(\d+)/": ("request_log", "instance_read"),
    r"DELETE /api/v0/instances/(\d+)/": ("destroy", "instance_write"),
}
STOPPED = {"cur_state": "stopped", "next_state": "stopped", "intended_status": "stopped"}
REFUSALS = {
    "no_capacity": (
        404,
        "invalid_args",
        "error 404/3603: no_such_ask Instance type by id 1 is not available.",
    ),
    "quota": (400, "insufficient_credit", "Your account lacks credit; see the billing page."),
    "auth": (404, "auth_error", "Invalid user key"),
    "fatal": (400, "invalid_args", "error 400/3467: Invalid args"),
}
TOO_FREQUENT = Response(429, b"API requests too frequent: endpoint threshold=4.5")


class VastCloud(HttpCloud):
    """An ask stays after it is rented, as on a machine with many GPUs, until a test takes it away."""

    TYPE = "vastai"
    REGIONS = ("us-texas", "se-sweden")
    SMALL, GPU, BIG = "101", "102", "103"  # Asks in the first region. 201 to 203 are in the second.

    def __init__(self, hosts=None):
        super().__init__(hosts)
        self.key = uuid4().hex * 2
        self.permissions = {permission for _, permission in ROUTES.values()}
        self.credit = 25.0
        self.intervals = {}  # By a handler's name: the seconds that must pass between two calls.
        self.honours_cancel_unavail = True
        self.rows = {}  # By a machine's id: its fields, over those that follow from its state.
        self.logs = {}
        self.market = Market()
        self._called_at, self._uploads, self._tokens = {}, {}, {}
        for first, place, markup in ((101, "Texas, US", 1), (201, "Sweden, SE", 1.25)):
            small = {"gpu_name": "RTX 3060", "gpu_ram": 12288, "compute_cap": 860, "cpu_cores_effective": 4.0}
            big = {"gpu_name": "H100 SXM", "gpu_ram": 81559, "compute_cap": 900, "num_gpus": 8}
            kinds = [(0.08, 300, small), (0.4, 200, {}), (16, 100, big | {"cpu_cores_effective": 64.0})]
            for ask_id, (price, score, fields) in enumerate(kinds, first):
                self.market.add(
                    ask_id, geolocation=place, dph_base=price * markup, score=score / markup, **fields
                )

    def __enter__(self):
        """Within this process the backend need not wait seconds between calls, as `intervals` is empty."""
        self._unpaced = patch.dict(LIMITS, dict.fromkeys(LIMITS, RateLimit(10_000, 10_000)))
        self._unpaced.start()
        return super().__enter__()

    def __exit__(self, *_):
        self._unpaced.stop()
        super().__exit__()

    @property
    def config(self):
        creds = {"type": "api_key", "api_key": self.key}
        return {"type": self.TYPE, "regions": list(self.REGIONS), "creds": creds}

    @property
    def wrong_config(self):
        return self.config | {"creds": {"type": "api_key", "api_key": "0" * 64}}

    @property
    def environment(self):
        return {"DSTACKD_VASTAI_ENDPOINT": f"{self.url}/api"}

    def action_of(self, request):
        handler, _, subjects = _route(request)
        if handler == "list":
            return "find" if "label" in request.path else "list"
        return (
            {"rent": "launch", "destroy": "terminate"}.get(handler, "other") if subjects != [0] else "other"
        )

    def serve(self, request):
        url = urlsplit(request.path)
        if url.path.startswith("/logs/"):
            return self._download(url.path, request)
        if not url.path.endswith("/"):
            return Response(308, b"", {"Location": f"{url.path}/"})
        handler, permission, subjects = _route(request)
        try:
            self._admit(request, handler, permission)
            fields = json.loads(request.body) if request.body else dict(parse_qsl(url.query))
            return getattr(self, f"_{handler}")(fields, *subjects)
        except Refusal as refusal:
            return refusal.response

    def refuse(self, request, how):
        if how == "server_error":
            return Response(502, b"<html>Bad gateway</html>")
        return TOO_FREQUENT if how == "throttled" else Refusal(*REFUSALS[how]).response

    def add_machine(self, tags):
        with self.lock:
            vm = self._add_vm(self.market.asks[int(self.SMALL)], name=name_for(tags))
            vm.state = "running"
            return vm

    def interrupt(self, vm):
        self._stop(vm, actual_status="exited", status_msg=f"success, running {vm.image}", **STOPPED)

    def run_out_after_accepting(self, vm):
        self._stop(vm, actual_status="loading", **STOPPED)

    def fail_pull(self, vm):
        words = f"Error response from daemon: manifest for {vm.image} not found: manifest unknown"
        self._stop(vm, actual_status="loading", status_msg=words)

    def exit(self, vm, status, output):
        self.logs[vm.id] = output
        self._stop(vm, actual_status="exited", status_msg=f"success, running {vm.image}")

    def _stop(self, vm, **fields):
        with self.lock:
            self.rows[vm.id] |= fields
            self.end(vm, "stopped")

    def _admit(self, request, handler, permission):
        if handler is None:
            raise Refusal(404, "not_found", "The resource could not be found.")
        if request.headers.get("authorization") != f"Bearer {self.key}":
            raise Refusal(*REFUSALS["auth"])
        if permission not in self.permissions:
            raise Refusal(401, "auth_error", "Authorization Error. Your key lacks the route's access")
        now, last = time.monotonic(), self._called_at.get(handler)
        self._called_at[handler] = now
        if last is not None and now - last < self.intervals.get(handler, 0):
            raise Refusal(429, "HTTPTooManyRequests", "API requests too frequent")

    def _user(self, _):
        return answer({"id": 4711, "credit": max(self.credit, 0), "balance": min(self.credit, 0)})

    def _search(self, query):
        return self.market.search(query)

    def _rent(self, body, ask_id):
        require(ask_id, "error 400/3467: Invalid args: 'id' is required and must be a valid offer ID")
        ask = self.market.asks.get(ask_id)
        if ask is None or not ask["rentable"]:
            raise Refusal(*REFUSALS["no_capacity"])
        renting.check_request(body, ask)
        if self.credit <= 0:
            raise Refusal(*REFUSALS["quota"])
        has_lost = body.get("price", ask["min_bid"]) < ask["min_bid"]
        if has_lost and body.get("cancel_unavail") and self.honours_cancel_unavail:
            raise Refusal(410, "no_such_ask", f"error 410/3907: no_such_ask {ask_id} is no longer available.")
        vm = self._add_vm(
            ask,
            body.get("price"),
            renting.script_of(body),
            body.get("disk", 8),
            name=body.get("label"),
            image=body["image"],
            login=renting.login_of(body),
            inner_port=renting.port_of(body),
            environment={"CONTAINER_API_KEY": uuid4().hex},
        )
        if has_lost:
            self.run_out_after_accepting(vm)
        key = vm.environment["CONTAINER_API_KEY"]
        return answer({"success": not has_lost, "new_contract": int(vm.id), "instance_api_key": key})

    def _add_vm(self, ask, bid=None, script="", disk_gb=8, **fields):
        place, country = ask["geolocation"].lower().replace(" ", "").split(",")
        vm_id, region = str(9000 + len(self.vms)), f"{country}-{place}"
        vm = Vm(
            vm_id,
            region,
            None,
            str(ask["id"]),
            bid is not None,
            {},
            script,
            disk_gb,
            maps_port=True,
            **fields,
        )
        storage = ask["storage_cost"] * disk_gb / 720
        self.rows[vm.id] = {
            "geolocation": ask["geolocation"],
            "dph_total": (bid or ask["dph_base"]) + storage,
            "storage_total_cost": storage,
        }
        self.vms.append(vm)
        return vm

    def _row(self, vm):
        row = dict.fromkeys(STOPPED, "running") | {"id": int(vm.id), "label": vm.name, "is_bid": vm.spot}
        if vm.state == "running" and vm.address:
            ports = {f"{vm.inner_port}/tcp": [{"HostIp": "0.0.0.0", "HostPort": str(vm.port)}]}
            row |= {"status_msg": f"success, running {vm.image}", "ports": ports}
            row |= {"actual_status": "running", "public_ipaddr": f"{vm.address}\n"}
        else:
            row |= {"actual_status": "loading", "status_msg": "f7ec5a41d630: Pulling fs layer\n"}
        return row | self.rows[vm.id]

    def _list(self, query):
        filters = json.loads(query.get("select_filters", "{}"))
        rows = select(map(self._row, self.machines()), filters, {"id", "label", "actual_status"})
        if json.loads(query.get("order_by", "[]")) != [{"col": "id", "dir": "asc"}]:
            rows.reverse()
        if "after_token" in query:
            require(query["after_token"] in self._tokens, "Invalid token", "invalid_token")
            rows = [row for row in rows if row["id"] > self._tokens[query["after_token"]]]
        page, token = rows[: min(int(query.get("limit", 5)), 25)], None
        if len(page) < len(rows):
            token = urlsafe_b64encode(json.dumps({"values": {"id": page[-1]["id"]}}).encode()).decode()
            self._tokens[token] = page[-1]["id"]
        return answer({"success": True, "instances_found": len(page), "next_token": token, "instances": page})

    def _destroy(self, _, instance_id):
        vm = self._vm(instance_id)
        self.end(vm, "stopped")
        vm.address, vm.state = None, "leaving"
        return answer({"success": True, "msg": "Instance destroyed successfully"})

    def _request_log(self, body, instance_id):
        lines = self.logs.get(self._vm(instance_id).id, "").splitlines(keepends=True)
        path = f"/logs/{uuid4().hex}.log"
        self._uploads[path] = "".join(lines[-int(body["tail"]) :])
        return answer({"success": True, "result_url": self.url + path})

    def _download(self, path, request):
        """As S3, which refuses a bearer token, and says 403 of what is not there yet."""
        if "authorization" in request.headers or path not in self._uploads:
            return Response(403, b"<Error><Code>AccessDenied</Code></Error>")
        return Response(200, self._uploads[path].encode())

    def _vm(self, instance_id):
        for vm in self.machines():
            if vm.id == str(instance_id):
                return vm
        raise Refusal(404, "no_such_instance", f"Instance {instance_id} not found.")


def _route(request):
    for pattern, (handler, permission) in ROUTES.items():
        if found := re.fullmatch(pattern, f"{request.method} {urlsplit(request.path).path}"):
            return handler, permission, list(map(int, found.groups()))
    return None, None, []
