"""Faults. Each is a context: it begins on entry, and is mended on exit."""

import signal
from contextlib import contextmanager
from functools import partial

from tests.support.machines import send_signal

# At 10, locks and leases have expired. At 25, the link has hung up on the host.
SECONDS = (0.2, 0.2, 1, 1, 3, 3, 10, 10, 25)


def lanes(server, redis, hosts):
    """Lists of faults. Lanes run side by side, so no two share a target."""

    def of_processes(prefix):
        names = [name for name in server.commands if name.startswith(prefix)]
        return [partial(fault, server, name) for name in names for fault in (kill_process, freeze_process)]

    of_host = [drop_connections, kill_agent, freeze_agent, freeze_host, cut_off_host, cut_off_host]
    return [
        of_processes("worker"),
        [*of_processes("web"), *of_processes("beat")],
        [partial(flush_redis, redis)],
        *([partial(fault, host) for host in hosts[half::2] for fault in of_host] for half in (0, 1)),
    ]


@contextmanager
def kill_process(server, name):
    server.kill(name)
    yield f"kill {name}"
    server.start(name)


@contextmanager
def freeze_process(server, name):
    server.processes[name].send_signal(signal.SIGSTOP)
    yield f"freeze {name}"
    server.processes[name].send_signal(signal.SIGCONT)


@contextmanager
def flush_redis(redis):
    redis.flush()
    yield "flush Redis"


@contextmanager
def cut_off_host(host):
    host.cut_off()
    yield f"cut off {host.folder.name}"
    host.restore()


@contextmanager
def freeze_host(host):
    host.freeze()
    yield f"freeze {host.folder.name}"
    host.thaw()


@contextmanager
def drop_connections(host):
    host.drop_connections()
    yield f"drop the connections of {host.folder.name}"


@contextmanager
def kill_agent(host):
    send_signal(_agents(host), signal.SIGKILL)
    yield f"kill the agent of {host.folder.name}"


@contextmanager
def freeze_agent(host):
    agents = _agents(host)
    send_signal(agents, signal.SIGSTOP)
    yield f"freeze the agent of {host.folder.name}"
    send_signal(agents, signal.SIGCONT)


def _agents(host):
    """Supervisors have the same command line, but are not sshd's children."""
    sshds = {process.pid for process in host.select(lambda process: process.name() == "sshd")}
    return host.select(lambda process: "python" in process.name() and process.ppid() in sshds)
