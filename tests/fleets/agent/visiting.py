"""A running job of either runtime, as tests of visits use it."""

from contextlib import ExitStack, closing

from tests.support.services import free_port
from tests.support.waiting import wait_until

from .docker.driver import CONTAINER
from .driver import FOREVER, workload
from .visitor import Forward, Session

TERMINAL = {"rows": 31, "columns": 97}


def job_workload(script=FOREVER, *, in_container, **fields):
    """Keywords are fields of the workload or of its container."""
    container = {name: fields.pop(name, default) for name, default in CONTAINER.items()}
    defaults = {"argv": ["/bin/sh", "-c", script], "container": container if in_container else None}
    return workload(**defaults | fields)


class Job(ExitStack):
    """Closes its visits on exit."""

    def __init__(self, link, job):
        super().__init__()
        self.link, self.id = link, link.host.assign(job)
        link.sync()
        link.read_until(lambda: link.received("started", self.id) or link.received("ended", self.id))
        assert link.received("started", self.id), link.ended(self.id)
        self.door = link.wait_for("started", self.id)["door"]

    def enter(self, argv, terminal=None):
        return self.enter_context(closing(Session(self.door, argv, terminal)))

    def shell(self, script, terminal=None):
        return self.enter(["/bin/sh", "-c", script], terminal)

    def interactive(self):
        """Return once the shell reads its terminal."""
        session = self.enter(["/bin/sh", "-i"], TERMINAL)
        session.type(b"echo $((6 * 7))x\n")
        session.expect(b"42x")
        return session

    def output(self, script):
        status, stdout, stderr = self.shell(script).finish()
        assert status == 0, (stdout, stderr)
        return stdout.decode()

    def connect(self, port):
        return self.enter_context(closing(Forward(self.door, port)))

    def serve_once(self, script):
        """Return a port that runs the script for its first connection, and for no other."""
        port = free_port()
        self.enter(["busybox", "nc", "-l", "-p", str(port), "-e", "/bin/sh", "-c", script])
        self.await_listener(port)
        return port

    def await_listener(self, port):
        look = f"grep -qs ':{port:04X} 0*:0000 0A' /proc/net/tcp /proc/net/tcp6"
        self.output(f"until {look}; do sleep 0.005; done")

    def is_alive(self, pid):
        return self.shell(f"grep -q '^State:.[^Z]' /proc/{int(pid)}/status").finish()[0] == 0

    def await_death(self, *pids):
        wait_until(lambda: not any(map(self.is_alive, pids)), what="its processes to end")
