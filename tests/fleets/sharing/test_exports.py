"""Who may share what with whom, and what an importer gets to see."""

import json

import pytest

from dstackd.core.models import User
from fleets.models import Export, Fleet, ImportedFleet
from tests.api.tour import KEY, LOGIN
from tests.support.browser import Console, list_url, row_url, text_of
from tests.support.estate import BARE_FLEET
from tests.support.fleets import fleet_spec


def console_of(name):
    return Console(User.objects.get(name=name))


@pytest.fixture
def lender(party):
    """Its `rack` has a login and `env`, and its `spare` is not to be shared."""
    lender = party("infra")
    spec = fleet_spec("rack", ["a.test"], ssh_config=LOGIN | {"user": "hush-user"}, env={"TOKEN": "hush"})
    lender.rack = lender.api.post("fleets/create", {"spec": spec})
    lender.spare = lender.api.post(
        "fleets/create", {"spec": fleet_spec("spare", ["b.test"], ssh_config=LOGIN)}
    )
    return lender


def test_an_export_is_listed_changed_and_deleted_with_events_on_both_sides(lender, main, party):
    other = party("other")
    export = lender.export(main, other)
    assert lender.api.post("exports/list") == [export]
    assert export["imports"] == [{"project_name": "main"}, {"project_name": "other"}]
    (imported,) = main.api.post("imports/list")
    assert imported["export"]["exported_fleets"] == [{"id": lender.rack["id"], "name": "rack"}]
    assert (main.fleets(), main.api.post("fleets/list")) == (["infra/rack"], [])

    lender.update(add_exported_fleets=["spare"], remove_exported_fleets=["rack"])
    other.api.post("imports/delete", {"export_project_name": "infra", "export_name": "gpus"})
    assert (main.fleets(), other.fleets()) == (["infra/spare"], [])
    lender.api.post("exports/delete", {"name": "gpus"})

    assert main.fleets() == main.api.post("imports/list") == lender.api.post("exports/list") == []
    assert main.api.events(within_projects=[str(main.project.id)])[1:] == [
        "Import 'infra/gpus' created: fleets 'rack'",
        "Import 'infra/gpus' updated: fleets 'spare'",
        "Import 'infra/gpus' deleted",
    ]
    assert lender.api.events(target_projects=[str(lender.project.id)])[1:] == [
        "Export 'gpus' created: added fleets 'rack'; added importers 'main', 'other'",
        "Export 'gpus' updated: added fleets 'spare'; removed fleets 'rack'",
        "Export 'gpus' updated: importer 'other' left",
        "Export 'gpus' deleted",
    ]


def test_bad_requests_name_their_cause_and_change_nothing(lender, main, party):
    party("other").estate.add_host("theirs")
    for kind in ("local", "cloud"):
        Fleet.objects.create(project=lender.project, name=kind, kind=kind, spec=BARE_FLEET)
    before = [lender.export(main)], lender.api.events()
    new, old = {"name": "more"}, {"name": "gpus"}
    cases = [
        ("create", old, "'gpus' already exists"),
        ("create", {"name": "No/Way"}, "'No/Way' cannot be the name"),
        ("create", new | {"exported_fleets": ["local"]}, "'local' is a local fleet. Only SSH"),
        ("create", new | {"exported_fleets": ["rack", "cloud"]}, "'cloud' is a cloud fleet. Only SSH"),
        ("create", new | {"exported_fleets": ["theirs"]}, "Fleet 'theirs' does not exist"),
        ("create", new | {"exported_gateways": ["gate"]}, "Gateway 'gate' cannot be in an export"),
        ("create", new | {"importer_projects": ["infra"]}, "cannot import from itself"),
        ("create", new | {"importer_projects": ["nowhere"]}, "'nowhere' does not exist"),
        ("create", new | {"importer_projects": ["main"], "is_global": True}, "global and name importers"),
        ("update", new | {"set_global": True}, "Export 'more' does not exist"),
        ("update", old, "Nothing would change"),
        ("update", old | {"add_exported_gateways": ["gate"]}, "Gateway 'gate'"),
        ("update", old | {"add_exported_fleets": ["rack"]}, "has the fleet 'rack' already"),
        ("update", old | {"remove_importer_projects": ["other"]}, "has no importer 'other'"),
        ("update", old | {"add_exported_fleets": ["rack"], "remove_exported_fleets": ["rack"]}, "both added"),
        ("update", old | {"unset_global": True}, "is not global"),
        ("update", old | {"set_global": True, "unset_global": True}, "at once"),
        ("delete", new, "Export 'more' does not exist"),
    ]
    for verb, body, words in cases:
        assert words in lender.api.refused(f"exports/{verb}", body).message
    assert (
        "'rack' does not exist"
        in main.api.refused("exports/create", new | {"exported_fleets": ["rack"]}).message
    )
    leaving = {"export_project_name": "infra", "export_name": "gpus"}
    assert lender.api.using(project="other").refused("imports/delete", leaving).code == "resource_not_exists"
    assert (lender.api.post("exports/list"), lender.api.events()) == before


def test_adding_an_importer_takes_an_admin_of_both_and_removing_one_of_either(lender, main, member):
    body = {"name": "gpus", "importer_projects": ["main"]}
    ann = member("ann", (lender, "admin"), (main, "manager"))
    assert "role 'admin' in both projects" in ann.refused("exports/create", body).message
    ann.refused("exports/create", {"name": "gpus", "is_global": True}, status=403)

    member("bob", (lender, "admin"), (main, "admin")).post("exports/create", body)
    assert ann.post("exports/update", {"name": "gpus", "remove_importer_projects": ["main"]})["imports"] == []


def test_a_global_export_reaches_later_projects_until_it_is_unset(lender, main, party):
    lender.export(is_global=True)
    early = party("early")
    assert main.fleets() == early.fleets() == ["infra/rack"]
    assert lender.api.post("imports/list") == []
    leaving = {"export_project_name": "infra", "export_name": "gpus"}
    assert "is global" in main.api.refused("imports/delete", leaving).message

    lender.update(unset_global=True)
    main.api.post("imports/delete", leaving)
    assert (main.fleets(), early.fleets(), party("late").fleets()) == ([], ["infra/rack"], [])


def test_an_importer_reads_the_fleet_without_its_login_or_env_and_cannot_change_it(lender, main, member):
    ann, shared = member("ann", (main, "admin")), {"include_imported": True}
    there, host_id = ann.using(project="infra"), {"id": lender.rack["instances"][0]["id"]}
    there.refused("fleets/get", {"name": "rack"}, status=403)
    lender.export(main)

    fleet = there.post("fleets/get", {"name": "rack"})
    assert [fleet] == ann.post("fleets/list", shared) == ann.post("/api/fleets/list", shared)
    assert fleet == ann.post("fleets/get", {"id": fleet["id"]})
    assert (
        fleet["instances"] == ann.post("/api/instances/list", shared) == [ann.post("instances/get", host_id)]
    )
    assert fleet["instances"] == [there.post("instances/get", host_id)] == lender.rack["instances"]
    assert ann.post("/api/fleets/list") == ann.post("/api/instances/list") == []
    assert fleet["spec"]["configuration"]["ssh_config"]["hosts"] == ["a.test"]
    page = console_of("ann").read(ImportedFleet.objects.get(name="rack"))
    assert "rack-0" in page
    for hidden in ("hush", KEY.public.split()[1]):
        assert hidden in json.dumps(lender.api.post("fleets/get", {"name": "rack"}))
        assert hidden not in json.dumps(fleet) + page

    for api in (ann, there):
        assert api.refused("fleets/get", {"id": lender.spare["id"]}).code == "resource_not_exists"
        api.refused("instances/get", {"id": lender.spare["instances"][0]["id"]})
    assert ann.refused("fleets/delete", {"names": ["rack"]}).code == "resource_not_exists"
    ann.refused("instances/set_price", {"ids": [host_id["id"]], "price": 1})
    there.refused("fleets/delete", {"names": ["rack"]}, status=403)
    there.refused("fleets/list", status=403)
    assert console_of("ann").rows(Fleet) == []


def test_the_console_adds_edits_leaves_and_deletes(lender, main, party, member):
    other = party("other")
    member("ann", (lender, "admin"), (main, "admin"), (other, "admin"))
    member("bob", (main, "admin"))
    ann, bob = console_of("ann"), console_of("bob")
    form = {"project": lender.project.id, "name": "gpus", "importers": "main", "save": ""}
    add = f"{list_url(Export)}add/"

    assert "Fleet 'gone' does not exist" in text_of(ann.post(add, form | {"fleets": "gone"}))
    ann.post(add, form | {"fleets": "rack"})
    ann.act("edit", export := Export.objects.get(), fleets="spare", importers="main, other")
    assert main.fleets() == other.fleets() == ["infra/spare"]
    assert "main, other" in ann.read(export)

    (fleet,) = bob.rows(ImportedFleet)
    assert (bob.rows(Export), bob.get(row_url(export)).status_code) == ([], 302)
    assert "valid choice" in text_of(bob.act("stop_importing", fleet, chosen="infra/gpus in other"))
    bob.act("stop_importing", fleet, chosen="infra/gpus in main")
    assert (main.fleets(), other.fleets()) == ([], ["infra/spare"])

    ann.act("delete", export)
    assert other.fleets() == []


def test_the_answer_to_a_change_is_as_the_list_has_it_without_what_was_deleted(infra, main, party):
    infra.estate.add_host("old")
    infra.export(party("zoo"), party("gone"), fleets=["rack", "old"])
    infra.api.post("fleets/delete", {"names": ["old"]})
    infra.api.post("/api/projects/delete", {"projects_names": ["gone"]})

    export = infra.update(add_importer_projects=["main"])

    assert [fleet["name"] for fleet in export["exported_fleets"]] == ["rack"]
    assert export["imports"] == [{"project_name": "main"}, {"project_name": "zoo"}]
