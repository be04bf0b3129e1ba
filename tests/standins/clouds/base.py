"""What every stand-in for a cloud has: faults to order, and a view of its machines.

A subclass speaks the provider's wire protocol on loopback. Tests use only what is declared here, so they run
on all. It overrides the methods that raise `NotImplementedError` for what `support.clouds.HAS` says it has.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ssl import SSLError

from backends.protocol import SERVER_TAG, TOKEN_TAG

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
    zone: str | None
    instance_type: str
    spot: bool
    tags: dict
    boot_script: str  # Or a container's script.
    disk_gb: int
    placement_group: str | None = None
    reservation: str | None = None
    state: str = "starting"  # Then "running", "stopped", "leaving" or "gone".
    address: str | None = None  # Its public and its private one.
    volumes: dict = field(default_factory=dict)  # The id of each disk that it has, and its path there.
    name: str = ""
    group: str | None = None  # The id of the compute group that it is a member of.
    rank: int = 0

    # Of a container.
    image: str | None = None
    login: tuple[str, str] | None = None  # The user name and password that its image is pulled with.
    environment: dict = field(default_factory=dict)  # What the provider adds.
    network: str = "public"  # Or "private", which only other machines reach, or "both".
    host_paths: dict = field(default_factory=dict)  # From a path in it to one on its host.
    inner_port: int = 22  # Where its script has sshd listen.
    maps_port: bool = False  # The provider publishes that port under another number.
    port: int = 22  # Where sshd is reached at `address`. Booting sets it.


class NoHosts:
    """Boots nothing. Its addresses are invented, so use it only where no link runs."""

    def __init__(self):
        self._count = 0
        self.endings = {}  # By a container's id: its script's exit status, and its log.

    def boot(self, vm):
        self._count += 1
        if vm.maps_port:
            vm.port = 20000 + self._count
        return f"192.0.2.{self._count % 250 + 1}"

    def ending(self, vm):
        return self.endings.get(vm.id)

    def halt(self, vm):
        pass

    def plug(self, vm, disk_id, path):
        pass

    def unplug(self, vm, disk_id, path):
        pass


class Cloud(ABC):
    """It offers these types in each of `REGIONS`, five times over at least, in each of `zones(region)`."""

    TYPE: str
    REGIONS: tuple[str, str]  # The first is cheaper.
    # Each is an `Offer.instance_type`.
    SMALL: str  # The cheapest. It has 2 CPUs and 8 GB at least.
    GPU: str  # One GPU of 24 GB.
    BIG: str  # 8 H100s and a fast network. It takes placement groups, or comes as a compute group.

    def __init__(self, hosts=None):
        self.hosts = hosts or NoHosts()
        self.lock = threading.RLock()  # Held while a request is served.
        self.vms = []  # Every machine that there ever was.
        self.calls = []  # The action and the monotonic time of each request.
        self.is_slow = False  # Machines stay starting or leaving, and disks detaching, until `catch_up`.
        self.sold_out = set()  # Of (zone, instance type).
        self._faults = defaultdict(list)
        self._hooks = defaultdict(list)

    @abstractmethod
    def __enter__(self): ...

    @abstractmethod
    def __exit__(self, *_): ...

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
                    self.boot(vm)
                elif vm.state == "leaving":
                    self.end(vm)

    def boot(self, vm):
        if "missing" in (vm.image or ""):
            self.fail_pull(vm)
        else:
            vm.port = vm.inner_port
            vm.address, vm.state = self.hosts.boot(vm), "running"

    def notice_endings(self):
        for vm in self.vms:
            if vm.image and vm.state == "running" and (ending := self.hosts.ending(vm)):
                self.exit(vm, *ending)

    def end(self, vm, state="gone"):
        """Without a word, as when somebody deletes it in the provider's console."""
        with self.lock:
            if vm.address is not None and vm.state not in ("stopped", "gone"):
                self.hosts.halt(vm)
            vm.state = state
            if state == "gone":
                vm.volumes.clear()

    def answer(self, request):
        """Every request comes through here, in whatever form the transport has. None: give no answer."""
        action = self.action_of(request)
        self._call_hook("before", action)
        with self.lock:
            self.calls.append((action, time.monotonic()))
            faults = self._faults[action] or self._faults["any"]
            how = faults.pop(0) if faults else None
            if how in REFUSALS:
                return self.refuse(request, how)
            self.notice_endings()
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
    def lost_config(self):
        """The same with the region `xx-atlantis-1`."""
        return self.config | {"regions": ["xx-atlantis-1"]}

    @property
    @abstractmethod
    def environment(self):
        """The variables that send a server's SDK here."""

    @classmethod
    def catalogue(cls):
        """Lines of the price catalogue, without the header."""
        return []

    def zones(self, region):
        """Two, or none."""
        return []

    @abstractmethod
    def action_of(self, request):
        """One of `ACTIONS`. Only the call that makes the machine is "launch", and so on."""

    @abstractmethod
    def serve(self, request): ...

    @abstractmethod
    def refuse(self, request, how): ...

    @abstractmethod
    def add_machine(self, tags):
        """Return a running `Vm` that no request made. Without tags, it bears `name_for(tags)`."""

    def interrupt(self, vm):
        """Take a spot machine back."""
        raise NotImplementedError

    def run_out_after_accepting(self, vm):
        """Leave a starting machine without capacity."""
        raise NotImplementedError

    def fail_pull(self, vm):
        """A starting container's image cannot be pulled, and the provider's words name it."""
        raise NotImplementedError

    def exit(self, vm, status, output):
        """A container's script has ended. It is no longer "running", whatever the provider shows."""
        raise NotImplementedError

    def add_disk(self, zone, size_gb, tags=None):
        """Return the id of a disk that no request made."""
        raise NotImplementedError

    def add_reservation(self, zone, instance_type, count):
        """Return its name, as a run's `reservation` has it."""
        raise NotImplementedError

    def disks(self):
        """The ids of the disks that are no machine's boot disk."""
        return []

    def placement_groups(self):
        """Their names."""
        return []

    def addresses(self):
        """The ids of the addresses that are billed apart from a machine."""
        return []

    def leftovers(self):
        """Whatever else was made for one machine and still exists, such as a boot disk or a pull secret."""
        return []


class HttpCloud(Cloud):
    """Its requests are `Request`s, and its answers `Response`s. `tls` is a server's `SSLContext`."""

    def __init__(self, hosts=None, *, tls=None):
        super().__init__(hosts)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _handler_for(self), bind_and_activate=False)
        self._server.request_queue_size = 256
        self._server.server_bind()
        self._server.server_activate()
        if tls:
            self._server.socket = tls.wrap_socket(
                self._server.socket, server_side=True, do_handshake_on_connect=False
            )
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


def name_for(tags):
    """What stands in for these tags at a provider that has none."""
    if SERVER_TAG not in tags:
        return "somebody-elses"
    return f"dstackd-{tags[SERVER_TAG][:16]}-{tags.get(TOKEN_TAG, '')}"


def _handler_for(cloud):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self):
            with suppress(ConnectionError, SSLError):  # The caller was killed, or has given up.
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
