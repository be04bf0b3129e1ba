"""Faults. Each is a context: it begins on entry, and is mended on exit."""

import signal
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import redis

from tests.chaos.ledgers import mark
from tests.support.machines import send_signal

SKEWS = (-120, -20, 20, 120)
QUEUES = ("dstackd:fast", "dstackd:slow")
CLOUD_WRITES = ("launch", "launch", "attach", "detach", "terminate")
CALL_AWAITED_SECONDS = 10


@dataclass(frozen=True)
class Fault:
    kind: str
    target: str
    strike: partial

    @property
    def is_slow_to_mend(self):
        return self.strike.func in (kill_process, skew_clock, time_out_cloud)

    def __str__(self):
        return f"{self.kind} ({self.target})"


def list_faults(rig, *, is_short):
    """The short form leaves out what is slow, or touches other tests."""
    faults = []

    def add(target, kind, strike, *arguments):
        faults.append(Fault(kind, target, partial(strike, *arguments)))

    for name in rig.server.commands:
        role = name.partition("-")[0]
        add(name, f"kill a {role}", kill_process, rig.server, name)
        add(name, f"freeze a {role}", freeze_process, rig.server, name)
    add("Redis", "flush Redis", flush_redis, rig.redis)
    add("Celery", "drop messages", intercept_messages, rig, 0)
    add("Celery", "repeat messages", intercept_messages, rig, 3)
    for host in rig.rack:
        name = host.folder.name
        add(name, "drop a host's connections", drop_connections, host)
        add(name, "kill an agent", kill_agent, host)
        add(name, "freeze an agent", freeze_agent, host)
        add(name, "freeze a host", freeze_host, host)
        add(name, "partition a host", cut_off_host, host)
        if not is_short:
            add(name, "reboot a host", reboot_host, host)
            add(name, "fill a disk", fill_disk, host)
    if not is_short:
        add("Redis", "restart Redis", restart, rig.redis, signal.SIGKILL)
        add("PostgreSQL", "restart PostgreSQL", restart, rig.postgres, signal.SIGINT)
        add("PostgreSQL", "crash PostgreSQL", restart, rig.postgres, signal.SIGQUIT)
        for action in CLOUD_WRITES:
            add("cloud", "throttle the cloud", throttle_cloud, rig)
            add("cloud", f"time out the cloud's {action}", time_out_cloud, rig, action)
        for name in rig.server.clocks:
            for seconds in SKEWS:
                add("clocks", "skew a clock", skew_clock, rig.server, name, seconds)
    return faults


def draw_storm(faults, random, size):
    """A target has one fault at a time."""
    targets = list(dict.fromkeys(fault.target for fault in faults))
    struck = random.sample(targets, min(size, len(targets)))
    return [random.choice([fault for fault in faults if fault.target == target]) for target in struck]


@contextmanager
def kill_process(server, name):
    server.kill(name)
    yield
    server.start(name)


@contextmanager
def freeze_process(server, name):
    server.processes[name].send_signal(signal.SIGSTOP)
    yield
    server.processes[name].send_signal(signal.SIGCONT)


@contextmanager
def skew_clock(server, name, seconds):
    server.set_clock(name, seconds)
    yield
    server.set_clock(name, 0)
    time.sleep(1)  # As long as libfaketime keeps what it has read.
    if name.startswith("worker"):
        server.caught_up_at = max(server.caught_up_at, time.monotonic() + seconds)


@contextmanager
def flush_redis(service):
    service.flush()
    yield


@contextmanager
def restart(service, number):
    service.process.send_signal(number)
    yield
    service.process.wait()
    service.start()


@contextmanager
def intercept_messages(rig, copies):
    """Compete with the workers for Celery's messages, and pass on so many copies of each, the last late."""
    mended, taken = threading.Event(), {}

    def intercept():
        while not mended.is_set():
            with suppress(redis.RedisError):
                if popped := client.brpop(QUEUES, timeout=0.1):
                    queue, message = popped
                    now = min(copies, 1) if message in taken else max(copies - 1, 0)
                    taken[message] = queue
                    for _ in range(now):
                        client.lpush(queue, message)
                    continue
            mended.wait(0.01)

    with redis.Redis.from_url(rig.redis.url) as client:
        threads = [threading.Thread(target=intercept, daemon=True) for _ in range(1 if copies else 4)]
        for thread in threads:
            thread.start()
        yield
        mended.set()
        for thread in threads:
            thread.join()
        for message, queue in taken.items() if copies else ():
            client.lpush(queue, message)
    rig.effects[f"messages {'repeated' if copies else 'dropped'}"] += len(taken)


@contextmanager
def throttle_cloud(rig):
    calls = len(rig.cloud.calls)
    rig.cloud.fail("any", "throttled", times=10_000)
    yield
    rig.cloud.mend()
    rig.effects["cloud calls throttled"] += len(rig.cloud.calls) - calls


@contextmanager
def time_out_cloud(rig, action):
    """The next such call takes effect, hangs while the fault lasts, and gets no answer even then."""
    hit, mended = threading.Event(), threading.Event()

    def hang():
        hit.set()
        mended.wait()

    with rig.cloud.lock:
        rig.cloud.hook("after", action, hang)
        rig.cloud.fail(action, "drop_after")
    yield
    rig.effects["cloud calls that acted and got no answer"] += hit.wait(CALL_AWAITED_SECONDS)
    rig.cloud.mend()
    mended.set()


@contextmanager
def cut_off_host(host):
    host.cut_off()
    yield
    host.restore()


@contextmanager
def freeze_host(host):
    host.freeze()
    yield
    host.thaw()


@contextmanager
def reboot_host(host):
    host.power_off()
    folders = host.home.glob(".dstackd-agent/*/workloads/*")
    mark(host, "rebooted", *(folder.name for folder in folders if not (folder / "ending").exists()))
    yield
    host.power_on()


@contextmanager
def fill_disk(host):
    filler = host.home / "filler"
    mark(host, "filled")
    with filler.open("wb", buffering=0) as file, suppress(OSError):
        while file.write(bytes(1 << 20)):
            pass
    yield
    filler.unlink()
    mark(host, "freed")


@contextmanager
def drop_connections(host):
    host.drop_connections()
    yield


@contextmanager
def kill_agent(host):
    send_signal(_agents(host), signal.SIGKILL)
    yield


@contextmanager
def freeze_agent(host):
    agents = _agents(host)
    send_signal(agents, signal.SIGSTOP)
    yield
    send_signal(agents, signal.SIGCONT)


def _agents(host):
    """Supervisors have the same command line, but are not sshd's children."""
    sessions = {process.pid for process in host.select(lambda process: process.name() == "sshd")}
    return host.select(lambda process: "python" in process.name() and process.ppid() in sessions)
