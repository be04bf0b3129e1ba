"""What every stand-in for a cloud has: a server on loopback, faults to order, and a view of its machines.

A subclass speaks the provider's wire protocol. Tests use only what is declared here, so they run on all.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ACTIONS = (
    "launch",
    "find",
    "terminate",
    "list",
    "create_volume",
    "attach",
    "detach",
    "delete_volume",
    "other",
)
# The provider refuses, in its own way, and nothing changes.
REFUSALS = ("no_capacity", "quota", "auth", "throttled", "fatal", "server_error")
# The call takes effect. Then the answer is a 500, a 400, or a closed connection.
AFTERTHOUGHTS = ("error_after", "refusal_after", "drop_after")


@dataclass(frozen=True)
class Request:
    method: str
    path: str  # With the query.
    headers: dict
    body: bytes


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes
    headers: dict = field(default_factory=dict)


@dataclass
class Vm:
    id: str  # As `Machine.id`.
    region: str
    zone: str
    instance_type: str
    spot: bool
    tags: dict
    boot_script: str
    disk_gb: int
    placement_group: str | None = None
    reservation: str | None = None
    state: str = "starting"  # Then "running", "stopped", "leaving" or "gone".
    address: str | None = None  # Its public and its private one.
    volumes: dict = field(default_factory=dict)  # The id of each attached disk, and its path on the machine.


class NoHosts:
    """Boots nothing. Its addresses are invented, so use it only where no link runs."""

    def __init__(self):
        self._count = 0

    def boot(self, vm):
        self._count += 1
        return f"192.0.2.{self._count % 250 + 1}"

    def halt(self, vm):
        pass

    def plug(self, vm, disk_id, path):
        pass

    def unplug(self, vm, disk_id, path):
        pass


class Cloud(ABC):
    """Its catalogue has these types in each of `REGIONS`, on-demand and spot, in each of `zones(region)`."""

    TYPE: str
    REGIONS: tuple[str, str]  # The first is cheaper.
    SMALL: str  # 2 CPUs and 8 GB, the cheapest.
    GPU: str  # One GPU of 24 GB.
    BIG: str  # 8 H100s, a fast network, and placement groups.

    def __init__(self, hosts=None):
        self.hosts = hosts or NoHosts()
        self.lock = threading.RLock()  # Held while a request is served.
        self.vms = []  # Every machine that there ever was.
        self.calls = []  # The action and the monotonic time of each request.
        self.is_slow = False  # Machines stay starting or leaving, and disks detaching, until `catch_up`.
        self.sold_out = set()  # Of (zone, instance type).
        self._faults = defaultdict(list)
        self._hooks = defaultdict(list)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _handler_for(self), bind_and_activate=False)
        self._server.request_queue_size = 256
        self._server.server_bind()
        self._server.server_activate()
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def machines(self):
        """Those that are billed."""
        return [vm for vm in self.vms if vm.state != "gone"]

    def count(self, action):
        return sum(called == action for called, _ in self.calls)

    def fail(self, action, how, *, times=1):
        """Spoil the next calls of an action, or of "any"."""
        assert action in (*ACTIONS, "any")
        assert how in REFUSALS + AFTERTHOUGHTS
        self._faults[action] += [how] * times

    def hook(self, moment, action, callback):
        """Call back once, "before" or "after" the next such call takes effect. It may block the answer."""
        assert moment in ("before", "after")
        self._hooks[moment, action].append(callback)

    def mend(self):
        self._faults.clear()
        self._hooks.clear()

    def catch_up(self):
        with self.lock:
            for vm in self.vms:
                if vm.state == "starting":
                    vm.address, vm.state = self.hosts.boot(vm), "running"
                elif vm.state == "leaving":
                    self.end(vm)

    def end(self, vm, state="gone"):
        """Without a word, as when somebody deletes it in the provider's console."""
        with self.lock:
            if vm.address is not None and vm.state not in ("stopped", "gone"):
                self.hosts.halt(vm)
            vm.state = state
            if state == "gone":
                vm.volumes.clear()

    def answer(self, request):
        """None closes the connection."""
        action = self.action_of(request)
        self._call_hook("before", action)
        with self.lock:
            self.calls.append((action, time.monotonic()))
            faults = self._faults[action] or self._faults["any"]
            how = faults.pop(0) if faults else None
            if how in REFUSALS:
                return self.refuse(request, how)
            response = self.serve(request)
            if not self.is_slow:
                self.catch_up()
        self._call_hook("after", action)
        if how is None:
            return response
        refusal = {"error_after": "server_error", "refusal_after": "fatal"}.get(how)
        return refusal and self.refuse(request, refusal)

    def _call_hook(self, moment, action):
        with self.lock:
            callback = self._hooks[moment, action].pop(0) if self._hooks[moment, action] else None
        if callback:
            callback()

    @property
    @abstractmethod
    def config(self):
        """The entry of `backends` that signs in here, for `REGIONS`."""

    @property
    @abstractmethod
    def wrong_config(self):
        """The same with credentials that are well-formed, and refused."""

    @property
    @abstractmethod
    def environment(self):
        """The variables that send a server's SDK here."""

    @classmethod
    @abstractmethod
    def catalogue(cls):
        """Lines of the price catalogue, without the header."""

    @abstractmethod
    def zones(self, region):
        """Two."""

    @abstractmethod
    def action_of(self, request):
        """One of `ACTIONS`."""

    @abstractmethod
    def serve(self, request): ...

    @abstractmethod
    def refuse(self, request, how): ...

    @abstractmethod
    def interrupt(self, vm):
        """Take a spot machine back."""

    @abstractmethod
    def run_out_after_accepting(self, vm):
        """End a starting machine for lack of capacity."""

    @abstractmethod
    def add_machine(self, tags):
        """Return a running `Vm` that no request made."""

    @abstractmethod
    def add_disk(self, zone, size_gb, tags=None):
        """Return the id of a disk that no request made."""

    @abstractmethod
    def add_reservation(self, zone, instance_type, count):
        """Return its name, as a run's `reservation` has it."""

    @abstractmethod
    def disks(self):
        """The ids of the disks that are no machine's boot disk."""

    @abstractmethod
    def placement_groups(self):
        """Their names."""

    @abstractmethod
    def addresses(self):
        """The ids of the addresses that are billed apart from a machine."""


def _handler_for(cloud):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self):
            with suppress(ConnectionError):  # The caller was killed, or has given up.
                super().handle()

        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
            headers = {name.lower(): value for name, value in self.headers.items()}
            response = cloud.answer(Request(self.command, self.path, headers, body))
            if response is None:
                self.close_connection = True
                return
            self.send_response(response.status)
            for name, value in {**response.headers, "Content-Length": len(response.body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(response.body)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = respond  # noqa: N815

        def log_message(self, *_):
            pass

    return Handler
