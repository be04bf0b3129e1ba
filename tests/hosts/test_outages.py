"""What the network, a reboot or a hung host does to jobs."""

import time

from tests.hosts.checks import logins, wait_until_clean
from tests.hosts.marks import HASTY_SETTINGS, hasty, needs_namespace, patient
from tests.support.api import latest
from tests.support.fleets import SshFleet, signal_release
from tests.support.waiting import wait_until

QUEUED = {"on_events": ["no-capacity"], "duration": "1h"}
COUNT = "n=0; until [ -e release ]; do n=$((n+1)); echo $n; sleep 0.01; done; echo end"


def assert_nothing_was_lost(fleet, run, host):
    signal_release(host)
    run = fleet.api.wait(run)
    *numbers, end = fleet.api.logs(run).split()
    assert (run["status"], end) == ("done", b"end")
    assert [int(line) for line in numbers] == list(range(1, len(numbers) + 1))


@hasty
@needs_namespace
def test_a_short_outage_changes_nothing_and_loses_no_output(fleet, lab):
    host = lab.host()
    fleet.start(host)
    run = fleet.submit(COUNT)
    fleet.api.wait_for_output(run, b"10")

    host.cut_off()
    wait_until(lambda: fleet.instance()["termination_reason_message"], what="the link to hang up")
    host.restore()

    assert_nothing_was_lost(fleet, run, host)
    fleet.wait(status="idle", unreachable=False)


@patient
def test_dropped_connections_lose_no_output(fleet, lab):
    host = lab.host()
    fleet.start(host)
    run = fleet.submit(COUNT)

    for _ in range(2):
        before = logins(host)
        host.drop_connections()
        wait_until(lambda before=before: logins(host) > before)
        stored = len(fleet.api.logs(run))
        wait_until(lambda stored=stored: len(fleet.api.logs(run)) > stored)

    assert_nothing_was_lost(fleet, run, host)


@patient
def test_a_login_that_takes_five_seconds_loses_no_output(fleet, lab):
    host = lab.host(profile="if [ -e ~/slow ]; then touch ~/signing-in; sleep 5; fi")
    fleet.start(host)
    wait_for = "until [ -e {} ]; do sleep 0.1; done".format
    run = fleet.submit("seq 50", wait_for("~/signing-in"), "seq 51 99", wait_for("release"), "echo end")
    fleet.api.wait_for_output(run, b"50")

    (host.home / "slow").touch()
    host.drop_connections()
    fleet.api.wait_for_output(run, b"99")

    assert_nothing_was_lost(fleet, run, host)


@hasty
@needs_namespace
def test_a_long_outage_loses_the_jobs_but_never_the_host(fleet, lab):
    host = lab.host()
    [instance] = fleet.start(host)
    lost = fleet.submit("sleep 601")
    wait_until(lambda: "sleep 601" in host.commands())

    host.cut_off()
    cut_at = time.monotonic()

    fleet.wait(unreachable=True)
    assert latest(fleet.api.wait(lost))["termination_reason"] == "instance_unreachable"
    assert time.monotonic() - cut_at > HASTY_SETTINGS["host_timeout_seconds"] * 0.75
    fleet.wait(id=instance["id"], status="idle", unreachable=True)
    # `cat` fails for a process that has ended since the shell listed it.
    waiting = fleet.submit("cat /proc/[0-9]*/comm || true", retry=QUEUED)
    wait_until(lambda: latest(fleet.api.get(waiting))["status_message"] != "submitted")
    assert fleet.api.get(waiting)["status"] == "submitted"
    assert "sleep 601" in host.commands()

    host.restore()

    ended = fleet.api.wait(waiting)
    assert ended["status"] == "done", latest(ended)
    programs = fleet.api.logs(waiting).split()
    assert b"sshd" in programs
    assert b"sleep" not in programs, "The leftover outlived the new job's start."
    fleet.wait(id=instance["id"], status="idle", unreachable=False)


@patient
@needs_namespace
def test_a_reboot_loses_the_jobs_at_once_and_the_host_comes_back_idle(fleet, lab):
    host = lab.host()
    fleet.start(host)
    run = fleet.hold()

    host.reboot()

    # Silence alone would take 120 s.
    assert latest(fleet.api.wait(run, timeout=60))["termination_reason"] == "instance_unreachable"
    assert fleet.api.logs(run).split() == [b"held"]
    fleet.wait(status="idle", unreachable=False)
    assert fleet.run("echo back") == "back\n"


def test_ten_hung_hosts_delay_no_other_job(deploy, lab):
    api = deploy("embedded", host_timeout_seconds=86400).api  # Whatever waits for an agent waits for hours.
    fleet, hung, hung_hosts = SshFleet(api), SshFleet(api, "hung"), lab.hosts(10)
    hung.start(*hung_hosts[:5])
    fleet.start(lab.host())
    for host in hung_hosts:
        host.freeze()
    hung.apply(*hung_hosts)  # Five hang with an agent, and five in their set-up.
    for run in [hung.submit() for _ in range(5)]:
        assert api.wait(run, "provisioning")["status"] == "provisioning"

    fleet.run("true")

    assert [event for event in api.events() if "did not answer" in event] == [], "It sat out a set-up."


@hasty
def test_a_fleet_is_deleted_although_its_host_is_gone(fleet, lab):
    host = lab.host()
    fleet.start(host)
    host.power_off()

    fleet.delete()

    fleet.wait(status="terminated")
    wait_until(lambda: fleet.api.post("fleets/list") == [])


@patient
def test_a_host_deleted_between_two_connections_is_still_cleaned(fleet, lab):
    host = lab.host()
    fleet.start(host)

    host.drop_connections()
    fleet.delete()

    wait_until_clean(host)
