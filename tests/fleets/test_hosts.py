"""Adding and removing hosts. No link runs here, so nothing dials them."""

import pytest
from django.utils import timezone

from dstackd.core.encryption import encrypt
from dstackd.core.errors import Forbidden, Refused
from dstackd.core.models import User
from fleets.hosts import add_hosts, remove_hosts
from fleets.models import Fleet, Instance, Link
from fleets.specs.ssh import SshHost
from fleets.ssh.keys import read_private_key, read_ssh_key
from tests.core.api.rows import everything_stored
from tests.support.browser import Console, text_of
from tests.support.fleets import SshFleet
from tests.support.keys import Key


@pytest.fixture
def keys(tmp_path):
    return {name: Key(tmp_path / name) for name in ("fleet", "own", "jump", "new")}


@pytest.fixture
def file(keys):
    """What the fleet was applied from: its hosts, and its other fields."""
    jump = {"hostname": "jump.test", "user": "hop", **keys["jump"].fields()}
    hosts = ["a.test", {"hostname": "b.test", **keys["own"].fields()}]
    return hosts, {"ssh_config": {"user": "lab", "proxy_jump": jump, **keys["fleet"].fields()}}


@pytest.fixture
def rack(api, file):
    SshFleet(api).apply(*file[0], **file[1])
    return Fleet.objects.get()


def has_no_diff(api, hosts, fields):
    plan = SshFleet(api).plan(*hosts, **fields)
    return plan["current_resource"]["spec"] == plan["effective_spec"] == Fleet.objects.get().spec


def keys_in_use(keys):
    names = {key.public: name for name, key in keys.items()}
    return {
        row.hostname: [
            names[read_ssh_key(login.key.openssh).public] for login in (row.route.host, row.route.jump)
        ]
        for row in Instance.objects.in_service()
    }


def test_an_added_host_is_listed_as_a_file_would_list_it(api, project, admin, rack, file, keys):
    kept = set(Instance.objects.values_list("id", flat=True))
    spelled_out = SshHost(hostname="d.test", user="lab", ssh_key=read_ssh_key(keys["fleet"].private))

    add_hosts(project, "rack", ["c.test", spelled_out], actor=admin)

    assert has_no_diff(api, [*file[0], "c.test", "d.test"], file[1])
    assert not has_no_diff(api, *file)
    assert kept < set(Instance.objects.in_service().values_list("id", flat=True))
    usual = {f"{name}.test": ["fleet", "jump"] for name in "acd"}
    assert keys_in_use(keys) == usual | {"b.test": ["own", "jump"]}
    assert "PRIVATE KEY" not in everything_stored()


def test_a_removed_host_leaves_the_spec(api, project, admin, rack, file):
    remove_hosts(project, "rack", [0], actor=admin)

    assert has_no_diff(api, file[0][1:], file[1])
    assert list(Instance.objects.order_by("number").values_list("status", flat=True)) == [
        "terminating",
        "pending",
    ]


def test_a_busy_host_keeps_all_the_chosen_ones(api, project, admin, estate, rack, file):
    estate.answer(rack.instances.get(number=1))
    estate.start(api.submit())

    with pytest.raises(Refused, match="Jobs are running on 'rack-1'"):
        remove_hosts(project, "rack", [0, 1], actor=admin)

    assert has_no_diff(api, *file)


def test_only_a_projects_admin_points_the_fleets_key_at_a_new_host(api_as, project, rack, keys):
    api_as("ann", "manager")
    ann, own = User.objects.get(name="ann"), read_ssh_key(keys["new"].private)
    public_only = own.model_copy(update={"public": keys["fleet"].public, "private": None})

    for host in ("c.test", SshHost(hostname="c.test", ssh_key=public_only)):
        with pytest.raises(Forbidden, match="Give a private key"):
            add_hosts(project, "rack", [host], actor=ann)
    mislabelled = own.model_copy(update={"public": keys["fleet"].public})
    add_hosts(project, "rack", [SshHost(hostname="c.test", ssh_key=mislabelled)], actor=ann)

    assert (keys_in_use(keys)["a.test"], keys_in_use(keys)["c.test"]) == (["fleet", "jump"], ["new", "jump"])


def test_the_form_keeps_what_was_typed_and_the_key_without_showing_it(admin, rack, keys):
    console, pasted = Console(admin), "\ufeff" + keys["new"].private.replace("\n", "\r\n")

    page = text_of(console.act("add_hosts", rack, hostnames="c.test\r\nA.test", ssh_key=pasted))

    assert "Host a.test:22 via jump.test:22 is in fleet 'rack' already." in page
    assert "c.test\r\nA.test</textarea>" in page
    assert keys["new"].private.splitlines()[2] not in page
    kept = page.partition('name="ssh_key-kept" value="')[2].partition('"')[0]
    console.act("add_hosts", rack, hostnames="c.test", **{"ssh_key-kept": kept})
    assert keys_in_use(keys)["c.test"] == ["new", "jump"]


def test_no_other_ciphertext_stands_for_a_key(api_as, rack, keys):
    api_as("ann", "user")
    ann = User.objects.get(name="ann")

    for kept in (encrypt(keys["new"].private), "jünk"):
        page = text_of(Console(ann).act("add_hosts", rack, hostnames="c.test", **{"ssh_key-kept": kept}))
        assert "This field is required" in page


def test_a_key_is_the_same_however_often_it_was_read(keys):
    first = read_private_key(keys["fleet"].private)
    again = read_private_key(first.openssh)

    assert first.openssh != again.openssh
    assert len({first, again, read_private_key(keys["own"].private)}) == 2


def test_adding_a_host_leaves_the_others_connected(project, admin, estate, rack):
    estate.answer(rack.instances.get(number=0))
    link = Link.objects.create(seen_at=timezone.now())
    rack.instances.update(link_id=link.id)

    add_hosts(project, "rack", ["c.test"], actor=admin)

    assert rack.instances.get(number=0).link_id == link.id
