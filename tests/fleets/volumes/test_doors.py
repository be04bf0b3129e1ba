"""Volumes through the API, the admin and the real clients."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from dstackd.core.errors import Refused
from fleets.models.volumes import Volume
from fleets.volumes.actions import refuse_while_it_has_volumes, refuse_while_project_has_volumes
from tests.support.browser import MARKUP, Console, list_url, row_url
from tests.support.clients import CLIENT_VERSIONS, Client
from tests.support.deployments import TOKEN, Deployment
from tests.support.waiting import wait_until

REFUSALS = [
    ({"name": "Data"}, "cannot be the name of a volume"),
    ({"name": "taken"}, "exists already"),
    ({"backend": "gcp"}, "has no backend 'gcp'"),
    ({"backend": "runpod"}, "has no backend 'runpod'"),
    ({"region": "eu-north-1"}, "has no region 'eu-north-1'"),
    ({"region": "example.com/"}, "cannot be a volume's `region`"),
    ({"availability_zone": ""}, "cannot be a volume's `availability_zone`"),
    ({"size": None}, "Give the `size`"),
    ({"size": "100MB"}, "from 1GB to 64TB"),
    ({"size": "100000TB"}, "from 1GB to 64TB"),
    ({"tags": {"dstackd-server": "mine"}}, "dstackd-server"),
    ({"volume_id": "vol-*"}, "cannot be a `volume_id`"),
    ({"volume_id": "vol-1", "auto_cleanup_duration": "1h"}, "Remove `auto_cleanup_duration`"),
    ({"volume_id": "vol-1", "tags": {"team": "vision"}}, "Remove `tags`"),
]

# One process for all commands, since the client takes seconds to start.
SESSION = """
import sys
from dstack._internal.cli.main import main

for line in sys.argv[1:]:
    print("$", line, flush=True)
    sys.argv = ["dstack", *line.split()]
    try:
        main()
    except SystemExit as error:
        print("status", error.code)
"""


def test_a_volume_that_cannot_work_is_refused_with_the_cause(yard, api):
    yard.submit("taken")
    for fields, cause in REFUSALS:
        assert cause in api.refused("volumes/create", yard.configuration(**fields)).message, fields
    for route, body in [("get", {"name": "absent"}), ("delete", {"names": ["taken", "absent"]})]:
        assert api.refused(f"volumes/{route}", body).code == "resource_not_exists"
    assert yard.names() == ["taken"]
    nameless = yard.submit(None)
    assert nameless["name"] == nameless["configuration"]["name"] is not None


def test_only_members_see_and_change_volumes(yard, api_as):
    stranger, member = api_as("stranger"), api_as("member", "user")
    calls = {
        "create": yard.configuration(),
        "list": {},
        "get": {"name": "data"},
        "delete": {"names": ["data"]},
    }
    for route, body in calls.items():
        stranger.refused(f"volumes/{route}", body, status=403)
        member.post(f"volumes/{route}", body)

    assert stranger.post("/api/volumes/list") == member.post("/api/volumes/list", {"only_active": True}) == []
    assert [(row["user"], row["deleted"]) for row in member.post("/api/volumes/list")] == [("member", True)]


def test_lists_take_as_many_queries_for_many_volumes_as_for_one(yard, api, admin):
    console, counts = Console(admin), []
    for name in ("one", "two", "three"):
        yard.create(name)
        yard.claim(yard.add_instance(name)[0], name)
        with CaptureQueriesContext(connection) as queries:
            api.post("volumes/list")
            api.post("/api/volumes/list")
            counts.append(len(queries))
        counts.append(len(console.list_queries(Volume)))

    assert counts == counts[:2] * 3


def test_a_volume_keeps_its_backend_its_region_and_its_project(yard, cloud, project):
    yard.submit()
    guards = [
        lambda: refuse_while_it_has_volumes(yard.account, None),
        lambda: refuse_while_it_has_volumes(yard.account, [cloud.REGIONS[1]]),
        lambda: refuse_while_project_has_volumes(project),
    ]
    refuse_while_it_has_volumes(yard.account, [yard.region.upper()])
    for guard in guards:
        with pytest.raises(Refused, match="still has the volumes 'data'"):
            guard()

    yard.delete()
    for guard in guards:
        guard()


def test_the_admin_shows_a_volume_and_deletes_it_once_confirmed_and_unused(yard, cloud, admin):
    console = Console(admin)
    yard.create()
    instance, _ = yard.add_instance()
    allocation = yard.use(instance)
    Volume.objects.update(status_message=MARKUP)
    row = Volume.objects.get()
    assert f"{instance.name} (attached)" in console.read(row)
    assert console.shows_markup_as_text(row_url(row))
    assert console.post(row_url(row), {"status": "failed"}).status_code == 403
    assert "is in use" in console.act("delete", row).text

    yard.release(allocation)
    yard.sweep()
    console.act("delete", row, confirmed=False)
    assert yard.facts().trouble is None
    console.act("delete", row)
    assert "being deleted" in console.get(list_url(Volume)).text
    yard.sweep()

    assert cloud.disks() == []
    assert "deleted already" in console.act("delete", row).text


def test_both_clients_apply_list_get_and_delete_a_volume(cloud, tmp_path):
    server = Deployment.embedded(tmp_path, local_blocks=0)
    server.environment |= cloud.environment
    apply = "apply -f data.dstack.yml -y"
    lines = [apply, apply, "volume list -v", "volume get data --json", "volume delete data -y"]
    with server:
        server.api.post("backends/create", cloud.config)
        for version in CLIENT_VERSIONS:
            home = tmp_path / version
            client = Client(version, home).sign_in(server.url, TOKEN)
            (home / "data.dstack.yml").write_text(
                f"type: volume\nname: data\nbackend: aws\nregion: {cloud.REGIONS[0]}\nsize: 10GB\n"
                "auto_cleanup_duration: 2h\ntags: {team: vision}\n"
            )

            _, made, again, listed, got, deleted = client.script(SESSION, *lines).split("$ ")

            assert " active " in made
            assert "No configuration changes" in again
            assert any(zone in listed for zone in cloud.zones(cloud.REGIONS[0]))
            assert '"size_gb": 10' in got
            assert "Volume data deleted" in deleted
            wait_until(lambda: not server.api.post("volumes/list"), what="the volume to go")
            assert cloud.disks() == []
        assert "Traceback" not in server.log()
