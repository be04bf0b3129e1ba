import json

import pytest
import yaml
from django.db import connection, transaction

from backends import api as backends_api
from backends.actions import withdrawing
from backends.models import Account, Stock
from backends.stock import load_stalls
from dstackd.core.models import Project
from tests.core.api.rows import everything_stored
from tests.core.racing import at_once
from tests.support.clouds import STAND_INS, connect, on_every_cloud


def regions_on_offer(project):
    return {listing.offer.region for stall in load_stalls(project.id) for listing in stall.shelf.listings}


def secrets_of(config):
    """The ends of each, which no escaping changes."""
    return [
        value[-12:].strip('"}\n') for name, value in config["creds"].items() if name in ("secret_key", "data")
    ]


@on_every_cloud
def test_a_saved_backend_has_offers_at_once_and_its_secrets_are_never_seen_again(api, project, cloud, caplog):
    created = api.post("backends/create", cloud.config)

    assert regions_on_offer(project) == set(cloud.REGIONS)
    assert created == api.post(f"backends/{cloud.TYPE}/config_info")
    assert created == yaml.safe_load(api.post(f"backends/{cloud.TYPE}/get_yaml")["config_yaml"])
    assert created["creds"].keys() >= cloud.config["creds"].keys()
    assert {value for name, value in created["creds"].items() if name != "type"} <= {"(hidden)", ""}
    listed = api.post("/api/projects/main/get")["backends"]
    assert listed == [
        {"name": cloud.TYPE, "config": {name: it for name, it in created.items() if name != "creds"}}
    ]
    [secret] = secrets_of(cloud.config)
    assert secret in json.dumps(Account.objects.get().config["creds"]).replace('\\"', '"')
    assert secret not in everything_stored() + caplog.text
    assert api.events()[-1] == "Backend created"


@on_every_cloud
def test_wrong_credentials_and_an_unknown_region_are_named_and_nothing_is_stored(api, cloud):
    wrong = api.refused("backends/create", cloud.wrong_config)
    unknown = api.refused("backends/create", cloud.config | {"regions": [cloud.REGIONS[0][:-1] + "9"]})

    assert (wrong.code, f"'{cloud.TYPE}' were refused" in wrong.message) == ("invalid_credentials", True)
    assert (unknown.code, cloud.REGIONS[0][:-1] + "9" in unknown.message) == ("error", True)
    assert not Account.objects.exists()


def test_bad_entries_are_refused_by_name_without_a_call(api, cloud):
    def as_yaml(text, status=400):
        return api.refused("backends/create_yaml", {"config_yaml": text}, status=status).message

    hidden = {"creds": cloud.config["creds"] | {"secret_key": "(hidden)"}}
    misfit = api.refused("backends/create", cloud.config | {"vpc": "x", "regions": 3}, status=422)

    assert {tuple(it["loc"]) for it in misfit.json["detail"]} == {("body", "vpc"), ("body", "regions")}
    assert api.refused("backends/create", {"type": "azure"}).code == "backend_not_available"
    assert "in place of a secret" in api.refused("backends/create", cloud.config | hidden).message
    assert "'aws:x'" in api.refused("backends/create", cloud.config | {"tags": {"aws:x": ""}}).message
    assert "line 2" in as_yaml("type: aws\n\tcreds: x", 422)
    assert "a mapping with a `type`" in as_yaml("- type: aws")
    assert "creds: Field required" in as_yaml("type: AWS")
    assert api.refused("backends/update", cloud.config).code == "resource_not_exists"
    assert api.refused("backends/aws/config_info").code == "resource_not_exists"
    assert cloud.calls == []


def test_a_file_that_the_api_names_is_never_read(api, start_cloud, tmp_path):
    cloud = start_cloud("gcp")
    (tmp_path / "key.json").write_text(cloud.config["creds"]["data"])
    creds = {"type": "service_account", "filename": str(tmp_path / "key.json")}

    assert (
        "`creds.data` is missing" in api.refused("backends/create", cloud.config | {"creds": creds}).message
    )
    assert cloud.calls == []


def test_an_update_keeps_the_secrets_that_it_leaves_out_or_hides(api, project, cloud, account):
    shown = api.post("backends/aws/config_info")

    api.post("backends/update", {"type": "aws", "regions": [cloud.REGIONS[0]]})
    assert regions_on_offer(project) == {cloud.REGIONS[0]}
    api.post("backends/update_yaml", {"config_yaml": yaml.safe_dump(shown)})
    assert regions_on_offer(project) == set(cloud.REGIONS)
    assert api.refused("backends/update", cloud.wrong_config).code == "invalid_credentials"
    assert api.refused("backends/create", cloud.config).code == "resource_exists"

    assert Account.objects.get(id=account.id).config == account.config
    assert api.events()[-2:] == ["Backend updated"] * 2


def test_only_a_projects_admins_reach_its_backends(api, api_as, cloud, account):
    manager, boss, stranger = api_as("ann", "manager"), api_as("bob", "admin"), api_as("eve")
    Project.objects.update(is_public=True)
    paths = [str(url.pattern).partition("project_name>/")[2] for url in backends_api.routes.urls]

    for path in filter(None, paths):
        manager.refused(path.replace("<str:backend_name>", "aws"), status=403)
    assert boss.post("backends/BackendType.AWS/config_info")["type"] == "aws"
    assert stranger.post("/api/backends/list_types") == sorted(STAND_INS)
    assert len(manager.post("/api/projects/main/get")["backends"]) == 1
    assert stranger.post("/api/projects/main/get")["backends"] == []


def test_only_a_global_admin_may_use_the_servers_own_identity(api, api_as, cloud, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", cloud.config["creds"]["access_key"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", cloud.config["creds"]["secret_key"])
    boss, own = api_as("bob", "admin"), cloud.config | {"creds": {"type": "default"}}

    assert "global admin" in boss.refused("backends/create", own).message
    assert cloud.calls == []
    api.post("backends/create", own)
    assert "global admin" in boss.refused("backends/update", {"type": "aws", "public_ips": True}).message


def test_no_change_may_strand_a_machine(api, project, cloud, account, occupied):
    first, second = cloud.REGIONS

    for path, body, change in [
        ("backends/delete", {"backends_names": ["aws"]}, "be deleted"),
        ("/api/projects/delete", {"projects_names": ["main"]}, "be deleted"),
        ("backends/update", {"type": "aws", "regions": [first]}, "lose a region"),
    ]:
        assert (
            api.refused(path, body).message == f"The backend 'aws' cannot {change}. It still has a machine."
        )
    assert (Account.objects.get().config, regions_on_offer(project)) == (account.config, {first, second})

    api.post("backends/update", {"type": "aws", "regions": [second]})
    Account.objects.update(provider_id="another")
    assert "cannot move from account another to" in api.refused("backends/update", cloud.config).message


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("backends/delete", {"backends_names": ["aws"]}),
        ("/api/projects/delete", {"projects_names": ["main"]}),
    ],
)
def test_deleting_erases_the_credentials_and_the_offers(api, project, account, path, body):
    assert api.refused("backends/delete", {"backends_names": ["aws", "gcp"]}).code == "resource_not_exists"
    assert Account.objects.existing().exists()

    api.post(path, body)

    account.refresh_from_db()
    assert (account.deleted_at is not None, account.config) == (True, {})
    assert (load_stalls(project.id), Stock.objects.count()) == ([], 0)
    assert "Backend deleted" in api.events()


@pytest.mark.django_db(transaction=True)
def test_of_two_creations_one_wins_and_a_withdrawal_holds_the_row(api, cloud):
    replies = at_once([lambda: api.request("backends/create", cloud.config)] * 2)
    assert sorted(reply.status == 200 or reply.code == "resource_exists" for reply in replies) == [True] * 2
    assert Account.objects.count() == 1

    def unlocked_rows():
        with transaction.atomic():
            return len(Account.objects.select_for_update(skip_locked=True))

    def look(**_):
        seen.append((connection.in_atomic_block, at_once([unlocked_rows])))

    seen = []
    withdrawing.connect(look)
    api.post("backends/delete", {"backends_names": ["aws"]})
    withdrawing.disconnect(look)

    assert seen == [(True, [0])]
    assert connect(api, cloud).deleted_at is None
