import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pytest

from tests.support.waiting import freeze, wait_until

from .driver import FOREVER, PATIENCE_SECONDS, Host, Link, is_gone, workload
from .machine import BRISK_SECONDS, Machine, next_message

FAULTS = {
    "lost": ("failure", "The GPU at 0000:19:00.0 has fallen off the bus."),
    "needs_reset": ("failure", "GPU 1 needs a reset."),
    "needs_reboot": ("failure", "GPU 1 needs a reset."),
    "remap_failed": ("failure", "GPU 1 failed to remap a faulty row of its memory."),
    "remap_pending": ("warning", "GPU 1 has rows of memory waiting to be remapped."),
    "retirement_pending": ("warning", "GPU 1 has pages of memory waiting to be retired."),
    "hot": ("warning", "GPU 1 is too hot, and its hardware has slowed it down."),
}
HEALTHY: tuple[str, list[str]] = ("healthy", [])


@pytest.fixture
def machine(host: Host) -> Machine:
    return Machine(host)


def verdict(facts: dict[str, Any]) -> tuple[str, list[str]]:
    return facts["health"], facts["problems"]


def pipes(process: psutil.Process) -> set[str]:
    targets = (fd.resolve().name for fd in Path(f"/proc/{process.pid}/fd").iterdir())
    return {target for target in targets if target.startswith("pipe:")}


def next_facts(link: Link) -> Any:
    return next_message(link, "changed")["host"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_gpu_s_fault_is_graded_and_named(machine: Machine, fault: str) -> None:
    machine.install(count=2).set_gpu(1, faults=[fault])
    health, problem = FAULTS[fault]
    assert verdict(machine.connect().hello["host"]) == (health, [problem])


def test_a_lost_gpu_is_named_when_an_older_driver_lists_no_other(machine: Machine) -> None:
    gpus = machine.install(count=2)
    gpus.set_tool(driver="535.104.05")
    gpus.set_gpu(1, faults=["lost"])
    assert verdict(machine.connect().hello["host"]) == ("failure", [FAULTS["lost"][1]])


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_uncorrected_ecc_errors_are_a_failure_that_outranks_a_warning(machine: Machine, vendor: str) -> None:
    machine.install(vendor, count=2, faults=["hot"]).set_gpu(1, ecc_errors=3)
    health, problems = verdict(machine.connect().hello["host"])
    assert health == "failure"
    assert "GPU 1 has uncorrected ECC errors." in problems


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
@pytest.mark.parametrize("state", [{"condition": "no_driver"}, {"gpus": []}], ids=["no driver", "no card"])
def test_a_leftover_tool_is_no_problem(machine: Machine, vendor: str, state: dict[str, Any]) -> None:
    machine.install(vendor).set_tool(**state)
    facts = machine.connect().hello["host"]
    assert (facts["gpus"], facts["gpu_driver"], verdict(facts)) == ([], None, HEALTHY)


@pytest.mark.parametrize(("vendor", "pci_vendor"), [("nvidia", "0x10de"), ("amd", "0x1002")])
def test_a_missing_driver_is_a_failure_with_a_card_on_the_bus(
    machine: Machine, vendor: str, pci_vendor: str
) -> None:
    machine.install(vendor).set_tool(condition="no_driver")
    machine.write("sys/bus/pci/devices/0000:18:00.0/vendor", f"{pci_vendor}\n")
    machine.write("sys/bus/pci/devices/0000:18:00.0/class", "0x030200\n")
    health, [problem] = verdict(machine.connect().hello["host"])
    assert health == "failure"
    assert problem.startswith(f"{vendor}-smi fails with status")
    assert "driver" in problem


def test_a_driver_that_does_not_match_its_library_is_a_failure(machine: Machine) -> None:
    machine.install().set_tool(condition="broken")
    problem = "nvidia-smi fails with status 18: Failed to initialize NVML: Driver/library version mismatch"
    assert verdict(machine.connect().hello["host"]) == ("failure", [problem])


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_a_tool_s_failure_keeps_the_gpus_listed_and_recovery_is_told(machine: Machine, vendor: str) -> None:
    gpus = machine.install(vendor)
    link = machine.watch()
    gpus.set_tool(condition="no_driver")
    facts = next_facts(link)
    assert (facts["health"], facts["gpus"]) == ("failure", link.hello["host"]["gpus"])
    gpus.set_tool(condition="working")
    assert verdict(next_facts(link)) == HEALTHY


def test_a_driver_installed_later_shows_up_and_so_does_the_loss_of_a_gpu(machine: Machine) -> None:
    link = machine.watch()
    assert link.hello["host"]["gpus"] == []
    gpus = machine.install(count=2)
    assert len(next_facts(link)["gpus"]) == 2
    gpus.set_count(1)
    assert len(next_facts(link)["gpus"]) == 1


def test_a_problem_is_told_once_although_its_count_grows(machine: Machine) -> None:
    gpus = machine.install(ecc_errors=1)
    link = machine.watch()
    gpus.set_gpu(0, ecc_errors=2)
    calls = len(gpus.calls())
    wait_until(lambda: len(gpus.calls()) > calls + 4)
    link.ping()
    assert not link.received("changed")


def test_an_almost_full_disk_is_a_failure(machine: Machine) -> None:
    machine.limit_disk(mib=63)
    problem = "The disk of the agent's folder has less than 64 MiB free."
    assert verdict(machine.connect().hello["host"]) == ("failure", [problem])


def test_a_disk_that_has_room_again_is_told_without_waiting_for_the_next_check(machine: Machine) -> None:
    machine.limit_disk(mib=63)
    link = machine.connect()
    link.sync(sample_seconds=3600)
    link.ping()
    enter = ["nsenter", f"--target={link.process.pid}", "--user", "--mount", "--preserve-credentials"]

    subprocess.run([*enter, "mount", "-o", "remount,size=100m", "tmpfs", machine.host.state_dir], check=True)

    assert verdict(next_facts(link)) == HEALTHY


def test_a_hung_tool_is_a_failure_that_holds_up_nothing_and_is_run_once_at_a_time(machine: Machine) -> None:
    gpus = machine.install()
    link = machine.connect()
    agent = psutil.Process(link.process.pid)
    gpus.set_tool(condition="hung")
    calls = len(gpus.calls())
    link.sync(sample_seconds=BRISK_SECONDS)
    wait_until(lambda: len(gpus.calls()) > calls)
    [checker], stuck = agent.children(), agent.children(recursive=True)
    freeze(checker.pid)  # Or its patience could run out before the test has looked.

    job = machine.host.assign(workload(f"echo $PPID; {FOREVER}", gpus=[0], gpu_vendor="nvidia"))
    link.sync(sample_seconds=BRISK_SECONDS)
    [supervisor] = link.processes(job)
    assert not pipes(supervisor) & pipes(agent)
    wait_until(lambda: len(agent.children()) == 2)  # The sampler too is waiting for the tool.
    machine.host.allocations[job]["desired"] = "stop"
    link.sync(sample_seconds=BRISK_SECONDS)
    link.ended(job)
    link.ping()
    assert not any(map(is_gone, stuck))
    assert len(gpus.calls()) == calls + 1
    checker.resume()

    assert verdict(next_facts(link)) == ("failure", ["nvidia-smi does not answer."])
    assert all(map(is_gone, stuck))


def test_a_hung_tool_ends_with_its_agent(machine: Machine) -> None:
    gpus = machine.install()
    link = machine.watch()
    gpus.set_tool(condition="hung")
    calls = len(gpus.calls())
    wait_until(lambda: len(gpus.calls()) > calls)
    family = psutil.Process(link.process.pid).children(recursive=True)
    link.hang_up()
    wait_until(lambda: all(map(is_gone, family)))


def test_an_engine_that_starts_later_is_told_and_a_slow_one_delays_no_pong(machine: Machine) -> None:
    link = machine.watch()
    versions = b'{"MinAPIVersion": "1.24", "ApiVersion": "1.47"}'
    with socket.socket(socket.AF_UNIX) as engine:
        engine.settimeout(PATIENCE_SECONDS)
        engine.bind(machine.host.docker_host.removeprefix("unix://"))
        engine.listen()
        while not link.received("changed"):
            with engine.accept()[0] as caller, suppress(ConnectionError):  # After a stall, it calls again.
                is_greeting = caller.recv(4096).startswith(b"GET /version")
                link.ping()
                caller.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + (versions if is_greeting else b""))
        assert link.wait_for("changed")["host"]["runs_containers"]
