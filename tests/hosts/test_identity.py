"""The server talks only to the machine that it set up."""

from tests.hosts.checks import logins
from tests.hosts.marks import hasty
from tests.support.api import latest

pytestmark = hasty


def assert_refused(fleet):
    instance = fleet.wait(unreachable=True, saying="host key")
    assert any("host key" in event for event in fleet.api.events(target_instances=[instance["id"]]))
    run = fleet.api.wait(fleet.submit())
    assert latest(run)["termination_reason"] == "failed_to_start_due_to_no_capacity"
    return instance["termination_reason_message"]


def test_a_changed_host_key_is_refused_and_shown(fleet, lab):
    host = lab.host()
    fleet.start(host)
    before = logins(host)

    host.replace_host_key()
    host.drop_connections()

    assert host.host_key.fingerprint in assert_refused(fleet)
    assert logins(host) == before


def test_a_jump_hosts_changed_key_is_refused_and_shown(fleet, lab):
    jump = lab.jump_host()
    fleet.start(lab.host(jump=jump))
    before = logins(jump)

    jump.replace_host_key()
    jump.drop_connections()

    assert "jump host" in assert_refused(fleet)
    assert logins(jump) == before


def test_another_machine_at_the_address_is_not_taken_for_the_host(fleet, lab):
    host = lab.host()
    fleet.start(host)

    host.power_off()
    stranger = lab.host(in_place_of=host)

    assert_refused(fleet)
    assert (logins(stranger), stranger.files()) == (0, [])
