import sys
import time
from collections.abc import Callable
from typing import Any

import pytest

from tests.support.waiting import wait_until

from .driver import FOREVER, Host, Link, Message, workload
from .machine import BRISK_SECONDS, Machine, next_message

MIB = 1 << 20
BURN = "while __import__('time').process_time() < 0.3: pass"


def start(link: Link, script: str, **fields: Any) -> str:
    """Return once the script has printed "ready". Nothing is sampled yet."""
    job = link.start(script, **fields)
    link.wait_for_text(job, b"ready")
    return job


def next_sample(link: Link, fits: Callable[[Message], object] = bool) -> Message:
    link.sync(sample_seconds=BRISK_SECONDS)
    [sample] = next_message(link, "samples", lambda message: fits(message["samples"][0]))["samples"]
    return dict(sample)


def python(code: str) -> str:
    return f'{sys.executable} -IS -c "{code}"'


def test_cpu_counts_a_process_that_has_left_its_parent_and_session(link: Link) -> None:
    job = start(link, f"(setsid sh -c 'while :; do :; done' &); echo ready; {FOREVER}")
    next_sample(link)
    assert next_sample(link, lambda sample: sample["cpu_percent"] >= 20)["id"] == job


@pytest.mark.parametrize("script", [python(BURN), f"({python(BURN)} &) | cat"], ids=["child", "orphan"])
def test_cpu_counts_reaped_processes_once(link: Link, script: str) -> None:
    began = time.monotonic()
    start(link, f"{script}; echo ready; {FOREVER}")
    share = (next_sample(link)["cpu_percent"] + 0.5) / 100  # It is rounded, and of the time since the start.
    assert share * (time.monotonic() - began) >= 0.2
    next_sample(link, lambda sample: sample["cpu_percent"] == 0)


def test_cpu_is_never_negative_when_a_child_s_time_is_lost(link: Link) -> None:
    code = (
        "import os, signal\nsignal.signal(signal.SIGCHLD, signal.SIG_IGN)\nif os.fork(): signal.pause()\n"
        f"{BURN}\nprint(os.getpid(), 'ready', sep=os.linesep, flush=True); signal.pause()"
    )
    [child] = link.processes(start(link, python(code)))
    next_sample(link)
    child.kill()
    assert [next_sample(link)["cpu_percent"] >= 0 for _ in range(3)] == [True] * 3


def test_memory_that_forked_workers_share_counts_once(link: Link) -> None:
    code = "import os, signal; x = b'x' * (64 << 20); all(os.fork() for _ in 'abc') and print('ready')"
    start(link, python(f"{code}; signal.pause()"))
    sample = next_sample(link)
    assert 64 * MIB <= sample["working_set_bytes"] < sample["memory_bytes"] < 128 * MIB


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_each_workload_gets_its_own_gpus_from_one_call(host: Host, vendor: str) -> None:
    machine = Machine(host)
    gpus = machine.install(vendor, count=3)
    gpus.set_gpu(0, busy_percent=None, used_mib=None)
    gpus.set_gpu(2, busy_percent=97, used_mib=2048)
    link = machine.connect()
    jobs = [start(link, f"echo ready; {FOREVER}", gpus=own, gpu_vendor=vendor) for own in ([2, 1], [0], [])]
    link.sync(sample_seconds=BRISK_SECONDS)
    link.read_until(lambda: len(link.received("samples")) >= 2)
    link.sync()  # The usual pace. One more sampling may be under way.
    link.ping()
    calls = [call for call in gpus.calls() if "utilization" in call or "--usage" in call]
    assert len(calls) - len(link.received("samples")) in (0, 1)
    samples = {sample["id"]: sample["gpus"] for sample in link.received("samples")[0]["samples"]}
    assert [samples[job] for job in jobs] == [
        [{"busy_percent": 97, "memory_bytes": 2048 * MIB}, {"busy_percent": 0, "memory_bytes": 0}],
        [{"busy_percent": None, "memory_bytes": None}],
        [],
    ]


def test_samples_go_on_when_the_gpu_tool_fails(host: Host) -> None:
    machine = Machine(host)
    gpus = machine.install()
    link = machine.connect()
    start(link, f"echo ready; {FOREVER}", gpus=[0], gpu_vendor="nvidia")
    gpus.set_tool(condition="broken")
    assert next_sample(link)["gpus"] == [{"busy_percent": None, "memory_bytes": None}]


def test_a_workload_of_an_earlier_agent_is_sampled(host: Host, link: Link) -> None:
    job = start(link, f"echo ready; {FOREVER}")
    link.hang_up()
    assert next_sample(host.connect())["id"] == job


def test_frequent_syncs_do_not_put_off_sampling(host: Host, link: Link) -> None:
    host.assign(workload(FOREVER))

    def sync_again() -> object:
        link.sync(sample_seconds=0.2)
        link.ping()
        return link.received("samples")

    wait_until(sync_again)


def test_nothing_is_sampled_once_no_workload_runs(host: Host) -> None:
    machine = Machine(host)
    gpus = machine.install()
    link = machine.connect()
    link.run(gpus=[0], gpu_vendor="nvidia")
    calls = len(gpus.calls())
    link.sync(sample_seconds=BRISK_SECONDS)
    wait_until(lambda: len(gpus.calls()) > calls + 2)
    link.ping()
    assert not link.received("samples")
    assert not any("utilization" in call for call in gpus.calls())
