"""A host that cannot be set up says at which step and why, and is left as it was found."""

import json

import pytest

from tests.hosts.checks import wait_until_clean
from tests.hosts.marks import hasty, needs_namespace, patient
from tests.support.fleets import SshFleet
from tests.support.waiting import wait_until


def failure(fleet, cause):
    """The message of the pending instance, which `dstack fleet` and the events must show too."""
    instance = fleet.wait(status="pending", saying=cause)
    message = instance["termination_reason_message"]
    assert message in instance["region"]
    assert any(message in event for event in fleet.api.events(target_instances=[instance["id"]]))
    return message


@patient
def test_a_wrong_key_is_named(fleet, lab):
    host = lab.host(key_type="ed25519")
    fleet.apply(host.entry(**lab.key.fields()))

    assert host.user in failure(fleet, "key")
    wait_until_clean(host)


@patient
def test_a_wrong_key_for_the_jump_host_is_told_apart(fleet, lab):
    jump = lab.jump_host(key_type="ed25519")
    fleet.apply(lab.host(jump=jump).entry(proxy_jump=jump.entry(**lab.key.fields())))

    assert "jump host" in failure(fleet, "key")


@patient
@pytest.mark.parametrize("key_type", ["ed25519", "rsa-pem"])
def test_an_encrypted_key_is_refused_at_once(fleet, lab, key_type):
    key = lab.new_key(key_type, passphrase="open sesame")

    assert "passphrase" in fleet.refused(lab.host().entry(**key.fields()))
    assert fleet.api.post("fleets/list") == []


@patient
def test_a_closed_port_is_named(fleet, lab):
    host = lab.host()
    closed = host.entry(port=lab.host().port + 1)
    fleet.apply(closed)
    assert str(closed["port"]) in failure(fleet, "refused")


@patient
def test_a_missing_python_is_named(fleet, lab):
    host = lab.host(python=False)
    fleet.apply(host)

    failure(fleet, "python")
    wait_until_clean(host)


@patient
@needs_namespace
def test_a_full_disk_is_named_and_the_host_joins_once_there_is_room(fleet, lab):
    host = lab.host(disk_mib=70)
    filler = host.home.parent / "filler"
    filler.write_bytes(bytes(70 * 2**20 - 8192))
    fleet.apply(host)

    failure(fleet, "disk is full")
    wait_until_clean(host)

    filler.unlink()
    assert fleet.wait(status="idle")["termination_reason_message"] is None


@patient
def test_a_corrected_key_is_used_without_a_new_fleet(fleet, lab):
    host = lab.host(key_type="ed25519")
    fleet.apply(host.entry(**lab.key.fields()))
    failure(fleet, "key")

    fleet.start(host)


@patient
def test_a_banner_and_a_noisy_profile_do_no_harm(fleet, lab):
    noise = r"printf 'Welcome\0\377\n{}\n'; echo 'module: not found' >&2; seq 20000; printf 'no newline'"
    fleet.start(lab.host(banner="Authorised use only.\n" * 50, profile=noise))

    assert fleet.run("echo quiet") == "quiet\n"


@hasty
def test_a_host_switched_off_during_set_up_times_out_while_others_go_on(fleet, lab):
    doomed, sound = lab.host(profile="sleep 600"), lab.host()
    fleet.apply(doomed, sound)
    wait_until(lambda: "sleep 600" in doomed.commands())

    doomed.power_off()

    fleet.wait(1, status="idle")
    assert fleet.run("echo on") == "on\n"
    instance = fleet.wait(0, status="terminated", termination_reason="error")
    assert instance["termination_reason_message"]
    hosts = fleet.get()["spec"]["configuration"]["ssh_config"]["hosts"]
    assert [(host["hostname"], host["port"]) for host in hosts] == [(sound.address, sound.port)]


@patient
def test_private_keys_are_nowhere_in_clear(server, postgres, api, fleet, lab):
    host, shared = lab.host(key_type="ed25519", jump=lab.jump_host(key_type="ecdsa")), lab.new_key("rsa")
    wrong = lab.host(key_type="ed25519").entry(identity_file=None, ssh_key=None)
    fields = {"ssh_config": shared.fields()}
    # A plan repeats the spec as it was sent, since that is what the client goes on to apply.
    seen = [fleet.plan(host, wrong, **fields) | {"spec": None}, fleet.apply(host, wrong, **fields)]
    fleet.wait(0, status="idle")
    fleet.wait(1, saying="key")
    seen += [api.wait(fleet.submit()), api.plan(), fleet.plan(host, **fields)["current_resource"]]
    seen += [api.post("/api/fleets/list"), api.post("/api/instances/list"), api.events(), server.log()]
    seen.append(SshFleet(api, "other").refused(host, **fields))
    url = server.environment["DSTACKD_DATABASE_URL"]
    for (table,) in postgres.query("SELECT tablename FROM pg_tables WHERE schemaname = 'public'", url=url):
        seen.append(postgres.query(f'SELECT row::text FROM "{table}" row', url=url))

    for key in (host.key, host.jump.key, shared):
        secret = key.private.splitlines()[4]  # The first lines hold the public half.
        assert [index for index, text in enumerate(seen) if secret in json.dumps(text)] == []
