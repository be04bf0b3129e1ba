"""Operators' slips and hosts' odd states that must cost no job and leave nothing behind."""

from tests.hosts.checks import logins, wait_until_clean
from tests.hosts.marks import hasty, needs_namespace, patient
from tests.support.api import latest
from tests.support.waiting import wait_until


@hasty
def test_a_host_that_is_deleted_and_added_again_loses_the_jobs_that_were_given_up_on_it(fleet, lab):
    host = lab.host()
    fleet.start(host)
    lost = fleet.submit("sleep 777")
    wait_until(lambda: "sleep 777" in host.commands())
    host.replace_host_key()
    host.drop_connections()
    assert latest(fleet.api.wait(lost))["termination_reason"] == "instance_unreachable"

    fleet.api.post("fleets/delete_instances", {"name": fleet.name, "instance_nums": [0]})
    fleet.start(host)
    fleet.run("true")

    assert "sleep 777" not in host.commands()
    fleet.delete()
    wait_until_clean(host)


@patient
@needs_namespace
def test_an_agent_that_greets_and_dies_counts_as_silent(fleet, lab):
    host = lab.host()
    [instance] = fleet.start(host)
    next(host.home.glob(".dstackd-agent/*/workloads")).chmod(0)
    before = logins(host)

    host.drop_connections()

    wait_until(lambda: logins(host) >= before + 2)
    assert "Instance answers again" not in fleet.api.events(target_instances=[instance["id"]])
    fleet.wait(saying="Permission denied")


@patient
def test_a_key_that_the_host_does_not_accept_yet_costs_no_job(fleet, lab):
    host = lab.host()
    fleet.start(host)
    run = fleet.hold()

    fleet.apply(host.entry(**lab.new_key().fields()))

    assert "earlier ones" in fleet.wait(saying="earlier ones are in use")["region"]
    fleet.release(run, host)


@patient
@needs_namespace
def test_the_agent_upgrades_on_a_full_disk(fleet, lab):
    host = lab.host(disk_mib=200)
    fleet.start(host)
    run = fleet.submit("echo held; sleep 778")
    fleet.api.wait_for_output(run, b"held")
    [bundle] = host.home.glob(".dstackd-agent/*/*.pyz")
    bundle.rename(bundle.with_name("older.pyz"))
    host.run("sh", "-c", "cat /dev/zero > filler 2> /dev/null; true")

    host.drop_connections()
    fleet.api.stop(run)

    assert latest(fleet.api.wait(run))["termination_reason"] == "terminated_by_user"
    assert "sleep 778" not in host.commands()


@patient
def test_a_set_up_that_fails_after_the_upload_leaves_nothing_behind(fleet, lab):
    host = lab.host(
        profile="(while [ -d /proc/$$ ]; do sleep 0.02; [ -d ~/.dstackd-agent ] && echo mail; done) &"
    )
    fleet.apply(host)
    fleet.wait(status="pending", saying="shell profile")

    fleet.delete()

    wait_until_clean(host)
