import json

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from dstackd.core.ssh_keys import generate_key_pair
from fleets.models import Fleet, Instance
from fleets.ssh.keys import read_private_key
from tests.core.api.rows import everything_stored

PAIR = generate_key_pair("lab")
KEY = {"public": PAIR.public, "private": PAIR.private}
FORMS = serialization.PrivateFormat


def pem(key, form, password=None):
    lock = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    return key.private_bytes(serialization.Encoding.PEM, form, lock).decode()


def fleet_spec(*hosts, name="rack", ssh=None, **fields):
    ssh_config = {"user": "lab", "ssh_key": KEY, "hosts": list(hosts), **(ssh or {})}
    return {
        "configuration": {"type": "fleet", "name": name, "ssh_config": ssh_config, **fields},
        "profile": {},
    }


def planned(api, spec):
    plan = api.post("fleets/get_plan", {"spec": spec})
    return {"plan": {"spec": plan["spec"], "current_resource": plan["current_resource"]}}


def apply(api, *hosts, **fields):
    return api.post("fleets/apply", planned(api, fleet_spec(*hosts, **fields)))


def instance(name):
    return Instance.objects.existing().get(name=name)


def listed(api):
    fleet = api.post("fleets/get", {"name": "rack"})
    return [(row["hostname"], row["status"]) for row in fleet["instances"]]


def test_a_hosts_own_fields_override_the_fleets(api):
    jump = {"hostname": "gate", "user": "guest", "identity_file": "k", "ssh_key": KEY}
    own = {
        "hostname": "b",
        "port": 2,
        "user": "me",
        "blocks": "auto",
        "proxy_jump": jump,
        "internal_ip": "10.0.0.9",
    }
    apply(api, "a", own, ssh={"port": 22013, "network": "10.0.0.7/24"}, blocks=4)

    rows = [instance("rack-0"), instance("rack-1")]
    assert [(row.address, row.route.host.user, row.requested_blocks, row.network) for row in rows] == [
        ("a:22013", "lab", 4, "10.0.0.0/24"),
        ("b:2 via gate:22", "me", None, "10.0.0.9/32"),
    ]


def test_private_keys_are_neither_shown_nor_stored_in_the_clear(api):
    apply(api, "a", {"hostname": "b", "ssh_key": KEY})
    plan = api.post("fleets/get_plan", {"spec": fleet_spec("a", {"hostname": "b", "ssh_key": KEY})})

    assert plan["effective_spec"] == plan["current_resource"]["spec"]
    assert "PRIVATE KEY" not in json.dumps([plan["effective_spec"], api.post("fleets/list")])
    assert "PRIVATE KEY" not in str(everything_stored())


REFUSED = {
    "a cloud's field": (fleet_spec("a", idle_duration="1h"), "`idle_duration` is for cloud fleets"),
    "resources": (fleet_spec("a", resources={"gpu": 1}), "`resources` is for cloud fleets"),
    "a bad name": (fleet_spec("a", name="Rack"), "cannot be the name of a fleet"),
    "the local fleet's name": (fleet_spec("a", name="local"), "kept for the server's own machines"),
    "a host twice": (fleet_spec("a", {"hostname": "A", "port": 22}), "lists a:22 2 times"),
    "a user in the host's name": (fleet_spec("me@a"), "`user` and `port` are fields of their own"),
    "a port in the host's name": (fleet_spec("a:22"), "`user` and `port` are fields of their own"),
    "a zone": (fleet_spec({"hostname": "a", "internal_ip": "fe80::1%eth0"}), "cannot name a zone"),
    "no user": (fleet_spec("a", ssh={"user": None}), "Host a has no `user`"),
    "no key": (fleet_spec("a", ssh={"ssh_key": None}), "Host a has no private key"),
    "a public key": (fleet_spec("a", ssh={"ssh_key": KEY | {"private": PAIR.public}}), "is not an Ed25519"),
    "too many blocks": (fleet_spec("a", blocks=10_000), "The limit is 256"),
    "an unresolved variable": (fleet_spec("a", env=["TOKEN"]), "no value for TOKEN"),
}


@pytest.mark.parametrize(("spec", "cause"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_work_is_refused_by_name_at_plan_and_apply(api, spec, cause):
    assert cause in api.refused("fleets/get_plan", {"spec": spec}).message
    assert cause in api.refused("fleets/apply", {"plan": {"spec": spec}}).message
    assert not Fleet.objects.exists()


@pytest.mark.parametrize("form", [FORMS.OpenSSH, FORMS.PKCS8, FORMS.TraditionalOpenSSL], ids=str)
def test_keys_are_read_in_every_form_and_as_windows_saves_them_unless_encrypted(form):
    keys = {"rsa": rsa.generate_private_key(65537, 2048), "ecdsa": ec.generate_private_key(ec.SECP384R1())}
    if form != FORMS.TraditionalOpenSSL:
        keys["ed25519"] = ed25519.Ed25519PrivateKey.generate()
    for key_type, key in keys.items():
        assert read_private_key("\ufeff" + pem(key, form).replace("\n", "\r\n")).type == key_type
    with pytest.raises(ValueError, match="is encrypted"):
        read_private_key(pem(keys["ecdsa"], form, b"passphrase"))


def test_a_host_cannot_join_two_fleets_and_another_projects_names_stay_private(api):
    apply(api, "a")
    api.post("/api/projects/create", {"project_name": "other"})
    again = {"spec": fleet_spec("A", name="second")}

    assert "already in fleet 'rack'" in api.refused("fleets/get_plan", again).message
    assert "rack" not in api.using(project="other").refused("fleets/get_plan", again).message


def test_hosts_come_and_go_in_place_but_not_from_under_a_job(api, estate):
    apply(api, "a", "b")
    estate.answer(instance("rack-0"))
    run = api.submit()
    estate.start(run)

    apply(api, "c", "a")
    estate.let_hosts_leave()

    assert listed(api) == [("a", "busy"), ("c", "pending")]
    assert (
        "Jobs are running on 'rack-0'" in api.refused("fleets/apply", planned(api, fleet_spec("c"))).message
    )
    other_user = planned(api, fleet_spec("a", ssh={"user": "other"}))
    assert "Jobs are running" in api.refused("fleets/apply", other_user).message
    assert (api.get(run)["status"], len(listed(api))) == ("running", 2)


def test_a_stale_plan_cannot_remove_a_host_that_it_never_saw(api):
    apply(api, "a")
    stale = planned(api, fleet_spec("a", "b"))
    apply(api, "a", "c")
    assert api.refused("fleets/apply", stale).code == "resource_exists"
    assert (
        len(api.post("fleets/apply", stale | {"force": True})["spec"]["configuration"]["ssh_config"]["hosts"])
        == 2
    )


def test_a_host_that_cannot_be_set_up_shows_why_until_the_deadline_and_returns_with_the_next_apply(
    api, estate
):
    apply(api, "a", blocks=3)
    assert not estate.answer(instance("rack-0"), gpus=8)

    estate.sweep_machines(times=29, every=19)
    (row,) = api.post("fleets/get", {"name": "rack"})["instances"]
    assert (row["status"], row["region"]) == ("pending", row["termination_reason_message"])
    assert "8 GPUs cannot be split into 3" in row["region"]

    estate.sweep_machines(times=3, every=19)
    estate.let_hosts_leave()
    assert listed(api) == [("a", "terminated")]
    assert api.post("fleets/get", {"name": "rack"})["spec"]["configuration"]["ssh_config"]["hosts"] == []
    apply(api, "a", blocks=4)
    assert listed(api) == [("a", "pending")]


def test_one_machine_under_two_addresses_joins_once_but_clones_of_one_image_both_do(api, estate):
    apply(api, "a", "alias-of-a", "clone-of-a")
    key = {"host": "ssh-ed25519 SHA256:same"}
    joined = [
        estate.answer(instance(f"rack-{n}"), key, boot_id=boot) for n, boot in enumerate(["1", "1", "2"])
    ]
    assert joined == [True, False, True]
    assert "same machine as instance 'rack-0'" in instance("rack-1").status_message


def test_nodes_find_each_other_on_the_fleets_network_and_get_its_env(api, estate):
    apply(
        api,
        "a",
        "b",
        "c",
        ssh={"network": "10.9.0.0/16"},
        placement="cluster",
        env={"A": "$fleet", "B": "fleet"},
    )
    for number, second in enumerate(["10.9.0.5", "10.9.0.6", "fd00::1"]):
        estate.answer(instance(f"rack-{number}"), addresses=["192.168.0.1", second])
    run = api.submit(nodes=2, env={"B": "run"})
    estate.settle()

    env = estate.workload(run, 1)["env"]
    assert (env["DSTACK_NODES_IPS"], env["A"], env["B"]) == ("10.9.0.5\n10.9.0.6", "$$fleet", "run")
    assert "no address in 10.9.0.0/16" in instance("rack-2").status_message


def test_a_fleets_env_may_refer_to_secrets(api, estate):
    api.post("secrets/create_or_update", {"name": "hub", "value": "s3cret"})
    apply(api, "a", env={"HF_TOKEN": "${{ secrets.hub }}"})
    estate.answer(instance("rack-0"))
    run = api.submit()
    estate.settle()
    assert estate.workload(run)["env"]["HF_TOKEN"] == "s3cret"


def test_an_idle_host_under_another_user_is_another_instance(api, estate):
    apply(api, "a")
    estate.answer(instance("rack-0"))
    apply(api, "a", ssh={"user": "other"})
    assert listed(api) == [("a", "terminating"), ("a", "pending")]
