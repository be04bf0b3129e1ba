"""Jobs on another project's hosts, and what becomes of them when sharing ends."""

from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from dstackd.core.models import User
from dstackd.usage.ledger import catch_up
from dstackd.usage.models import Entry
from fleets.capacity import load_capacities
from fleets.link.reports import Sample
from fleets.models import Fleet, ImportedFleet
from fleets.sharing import domain_of
from fleets.usage import store_samples
from runs.models import Run
from tests.runs.services.conftest import Web
from tests.support.api import latest
from tests.support.browser import Console, row_url
from tests.support.estate import BARE_FLEET


def ids(*parties):
    return sorted(party.project.id for party in parties)


def placed(party, **fields):
    run = party.api.submit(**fields)
    party.estate.settle()
    return party.api.get(run)


def host_of(run):
    return (latest(run)["job_provisioning_data"] or {}).get("instance_id")


def test_a_domain_is_all_that_shared_fleets_connect(infra, main, party, django_assert_num_queries):
    lab, far, alone = map(party, ("lab", "far", "alone"))
    with django_assert_num_queries(1):
        assert domain_of(main.project.id) == ids(main)
    lab.estate.add_host()
    infra.export(main, far)
    lab.export(far)
    lab.export(alone, name="empty", fleets=[])

    assert domain_of(main.project.id) == domain_of(lab.project.id) == ids(main, infra, lab, far)
    assert domain_of(alone.project.id) == ids(alone)
    main.api.post("/api/projects/delete", {"projects_names": ["far"]})
    assert domain_of(main.project.id) == ids(main, infra)
    lab.update(set_global=True)
    assert domain_of(alone.project.id) == ids(main, infra, lab, alone)


def test_all_who_share_a_fleet_get_the_same_hosts_once_in_as_many_queries(infra, main, party):
    lab, alone = party("lab"), party("alone")
    lab.estate.add_host()
    with CaptureQueriesContext(connection) as for_one:
        load_capacities(ids(infra))
    infra.export(main, lab)
    infra.export(main, name="again")
    lab.export(infra)

    with CaptureQueriesContext(connection) as for_all:
        loaded = load_capacities(ids(infra, main, lab, alone))
    owned, borrowed, both, nothing = (loaded[it.project.id] for it in (infra, main, lab, alone))
    assert [[fleet.lender for fleet in fleets] for fleets in (owned, borrowed, both, nothing)] == [
        [None, "lab"],
        ["infra"],
        [None, "infra"],
        [],
    ]
    assert owned[0].hosts[0] is borrowed[0].hosts[0] is both[1].hosts[0]
    assert len(for_all) == len(for_one)


def test_a_bare_name_is_the_projects_own_fleet_and_an_imported_one_takes_its_owners(infra, main):
    own = main.estate.add_host(blocks=4)
    assert host_of(placed(main, fleets=["infra/rack"])) is None
    infra.export(main)

    assert [offer["price"] for offer in main.api.plan()["job_plans"][0]["offers"]] == [0, 2]
    for fields, host in [
        ({"fleets": ["rack"]}, own),
        ({"fleets": ["main/rack"]}, own),
        ({"fleets": ["infra/rack"]}, infra.host),
        ({"instances": [{"fleet": "infra/rack", "instance": 0}]}, infra.host),
    ]:
        assert host_of(placed(main, **fields)) == str(host.id), fields
    assert host_of(placed(infra)) is None  # The importer holds both blocks.


def test_a_job_gets_its_own_projects_secrets_and_none_through_the_fleets_env(infra, main):
    env = {"IFACE": "ib0", "KEY": "${{ secrets.key }}"}
    Fleet.objects.update(spec=BARE_FLEET | {"configuration": {"env": env}})
    for each in (infra, main):
        each.api.post("secrets/create_or_update", {"name": "key", "value": f"of {each.project}"})
    infra.export(main)

    owners, borrowers = (
        each.estate.workload(placed(each, env={"OWN": "${{ secrets.key }}"}))["env"] for each in (infra, main)
    )
    assert [owners.get(name) for name in ("IFACE", "KEY", "OWN")] == ["ib0", "of infra", "of infra"]
    assert [borrowers.get(name) for name in ("IFACE", "KEY", "OWN")] == ["ib0", None, "of main"]


def test_an_importers_user_follows_their_job_and_sees_no_other(infra, main, member):
    infra.export(main)
    ann, estate = member("ann", (main, "user")), main.estate
    estate.start(infra.api.submit(name="hush"))
    estate.start(run := ann.submit(name="fit"))
    estate.print(run, b"epoch 1\n")
    sample = Sample(id=estate.allocation(run).id, cpu_percent=1, memory_bytes=9, working_set_bytes=8, gpus=[])
    store_samples([(infra.host.id, sample)], now=estate.now)

    assert (ann.logs(run), ann.metrics(run)["memory_usage_bytes"]) == (b"epoch 1\n", [9])
    assert ann.events(target_instances=[str(infra.host.id)]) == []
    assert "Assigned 1 of 2 blocks" in ann.events(within_runs=[run["id"]])
    console, fleet = Console(User.objects.get(name="ann")), ImportedFleet.objects.get()
    assert console.read(Run.objects.get(name="fit")).count(row_url(fleet)) == 2  # Its fleet, and its host.
    assert "2/2" in console.read(fleet)
    assert "hush" not in console.read(fleet) + str(ann.post("/api/events/list")) + str(
        ann.post("/api/runs/list")
    )


def test_the_importer_pays_for_its_blocks_and_the_owner_for_the_rest(infra, main):
    infra.api.post("instances/set_price", {"ids": [str(infra.host.id)], "price": 6})
    infra.export(main)
    main.estate.start(main.api.submit(resources={"gpu": 1}))
    catch_up(now=main.estate.now + timedelta(hours=2))

    jobs = Entry.objects.filter(kind="job")
    assert {(it.project.name, it.kind) for it in Entry.objects.all()} == {("main", "job"), ("infra", "idle")}
    assert sum(it.cost for it in jobs) == pytest.approx(3 * sum(it.gpu_hours for it in jobs))


def test_services_of_two_projects_get_different_ports_of_a_host(infra, main):
    infra.export(main)
    service = {"type": "service", "port": 8000}
    runs = [(each, each.api.submit("serve $DSTACKD_PORT", **service)) for each in (infra, main)]
    main.estate.settle()

    assert len({each.estate.allocation(run).port for each, run in runs}) == 2


@pytest.mark.parametrize(
    ("who", "path", "body"),
    [
        ("infra", "exports/delete", {"name": "gpus"}),
        ("infra", "exports/update", {"name": "gpus", "remove_exported_fleets": ["rack"]}),
        ("infra", "exports/update", {"name": "gpus", "remove_importer_projects": ["main"]}),
        ("main", "imports/delete", {"export_project_name": "infra", "export_name": "gpus"}),
    ],
)
def test_withdrawing_lets_a_placed_job_finish_and_sends_a_waiting_one_elsewhere(infra, main, who, path, body):
    infra.export(main)
    running, waiting = (placed(main, resources={"cpu": 16}, retry=True) for _ in range(2))
    main.api.using(project=who).post(path, body)

    main.estate.start(running)
    main.estate.print(running, b"still here")
    main.estate.end(running)
    assert (main.api.get(running)["status"], main.api.logs(running)) == ("done", b"still here")
    assert host_of(main.api.get(waiting)) is None
    own = main.estate.add_host("own")
    main.estate.skip(minutes=1)
    assert host_of(main.api.get(waiting)) == str(own.id)


def test_a_rollout_moves_a_service_off_a_fleet_that_is_no_longer_shared(infra, main):
    infra.export(main)
    web = Web(main.api, main.estate)
    web.serve()
    own = main.estate.add_host("own")
    infra.api.post("exports/delete", {"name": "gpus"})
    web.work(minutes=1)
    assert web.state() == {0: (0, "in")}

    web.serve("v2")
    assert web.state() == {1: (1, "in")}
    assert web.jobs().get(replica_num=1).allocation.instance_id == own.id


def test_neither_fleet_nor_project_is_deleted_under_an_importers_job(infra, main, party):
    infra.export(main)
    main.estate.start(run := main.api.submit())

    assert "Jobs are running on 'rack-0'" in infra.api.refused("fleets/delete", {"names": ["rack"]}).message
    for name in ("infra", "main"):
        main.api.refused("/api/projects/delete", {"projects_names": [name]})
    main.estate.end(run)
    infra.api.post("fleets/delete", {"names": ["rack"]})
    infra.estate.let_hosts_leave()
    infra.estate.sweep_machines(every=60)
    assert main.api.post("imports/list")[0]["export"]["exported_fleets"] == []
    assert domain_of(main.project.id) == ids(main)

    main.api.post("/api/projects/delete", {"projects_names": ["infra"]})
    party("infra").estate.add_host()
    assert main.fleets() == main.api.post("imports/list") == []
    assert main.api.get(run)["status"] == "done"


def test_one_pass_shares_a_fleet_fairly_and_its_owner_takes_back_what_was_borrowed(infra, main):
    def submit(party, name, **fields):
        return party.api.submit(name=name, retry=True, resources={"gpu": 1}, **fields)

    def holders():
        return sorted(Run.objects.filter(status="provisioning").values_list("name", flat=True))

    infra.export(main)
    early, late = [submit(main, f"main-{n}") for n in range(2)], submit(infra, "infra-0")
    main.estate.settle()
    assert holders() == ["infra-0", "main-0"]
    for run in early[0], late, early[1]:
        main.estate.end(run)

    main.api.post("allowances/set", {"max_gpus": {"any": 0}, "may_borrow": True})
    infra.api.post("allowances/set", {"max_gpus": {"any": 2}})
    spares = [submit(main, f"spare-{n}", priority=9, tags={"dstackd-preemptible": "true"}) for n in range(2)]
    main.estate.settle()
    assert holders() == ["spare-0", "spare-1"]

    submit(infra, "infra-1")
    main.estate.settle()
    (victim,) = [run for run in spares if main.estate.allocation(run).desired == "stop"]
    main.estate.end(victim)
    assert "infra-1" in holders()
    assert "quota of project main" in main.api.get(victim)["status_message"]


def test_only_the_owner_drains_a_host_and_learns_nothing_of_the_importers_fleets(infra, main, member):
    infra.export(main)
    main.estate.start(run := main.api.submit(name="fit", tags={"dstackd-preemptible": "true"}))
    own = main.estate.add_host("hush")
    boss, hosts = member("boss", (infra, "admin")), {"ids": [str(infra.host.id)]}
    member("ann", (main, "admin")).refused("instances/drain", hosts | {"reason": "Mine"})

    (move,) = boss.post("instances/preview_drain", hosts)
    dialog = Console(User.objects.get(name="boss")).act("drain", infra.host).text
    assert (move["has_room"], move["room"]) == (True, None)
    assert ("main/fit-0-0" in dialog, "hush" in dialog, run["id"] in dialog) == (True, False, False)

    boss.post("instances/drain", hosts | {"reason": "New driver"})
    main.estate.end(run, ending="stopped", exit_status=143)
    assert host_of(main.api.get(run)) == str(own.id)
