from uuid import uuid4

import pytest
from django.utils import timezone

from dstackd.core.actions.projects import create_project
from dstackd.core.changes import atomic_changes
from dstackd.core.models import User
from fleets.instances import note_silence
from fleets.local import join_local_fleet
from fleets.models import Fleet, Instance, Launch
from runs.models import Run
from tests.support.browser import MARKUP, Console, list_url, row_url, text_of
from tests.support.estate import Estate
from tests.support.passes import schedule_project


@pytest.fixture
def console(admin):
    return Console(admin)


@pytest.fixture
def instance(project):
    return add_machine(project)


def add_machine(project):
    instance = join_local_fleet(project, uuid4(), blocks=2)
    Estate(project).answer(instance, cpus=8, memory_gb=64, gpus=2)
    instance.refresh_from_db()
    return instance


def occupy_a_block(api, project):
    api.submit()
    schedule_project(project.id, now=timezone.now())


def test_an_instance_shows_its_blocks_and_hardware_also_on_its_fleets_page(console, api, project, instance):
    occupy_a_block(api, project)

    for page in (
        console.read(instance),
        console.read(instance.fleet),
        text_of(console.get(list_url(Instance))),
    ):
        assert ">1/2<" in page
        assert "2 x H100 (80 GB), 8 CPU, 64 GB memory, 500 GB disk" in page


def test_a_hosts_message_is_shown_as_text_and_can_be_searched_for(console, project, instance):
    add_machine(project)
    with atomic_changes() as changes:
        note_silence(changes, instance, MARKUP, now=timezone.now())

    for url in (list_url(Instance), row_url(instance), row_url(instance.fleet)):
        assert console.shows_markup_as_text(url)
    assert console.rows(Instance, q="alert(1)") == [instance]


def test_a_status_cannot_be_edited(console, instance):
    for row in (instance, instance.fleet):
        assert console.post(row_url(row), {"status": "terminated"}).status_code == 403


def test_a_fleet_is_deleted_only_once_confirmed(console, api, instance):
    console.act("delete", instance.fleet, confirmed=False)
    assert Fleet.objects.get().status == "active"

    console.act("delete", instance.fleet)

    assert (Fleet.objects.get().status, Instance.objects.get().status) == ("terminating", "terminating")
    assert "Fleet status changed: active -> terminating" in api.events()


def test_one_busy_fleet_keeps_all_the_selected_ones(console, api, admin, project, instance):
    idle = add_machine(create_project("lab", owner=admin, actor=None))
    occupy_a_block(api, project)

    page = text_of(console.act("delete", instance.fleet, idle.fleet))

    assert "Jobs are running on 'local-0'. Stop their runs first." in page
    assert {fleet.status for fleet in Fleet.objects.all()} == {"active"}


def test_a_deleted_fleet_never_stands_for_a_namesake(console, project, instance):
    console.act("delete", instance.fleet)
    namesake = add_machine(project).fleet

    assert "deleted already" in text_of(console.act("delete", instance.fleet))
    assert Fleet.objects.get(status="active") == namesake


def test_a_project_with_a_fleet_is_not_deleted(console, project, instance):
    assert "still has the fleets 'local'" in text_of(console.act("delete", project))


def test_a_fleets_page_hides_its_private_keys(console, instance):
    host = {"hostname": "gpu-1", "ssh_key": {"public": "the-public-key", "private": "the-private-key"}}
    Fleet.objects.update(spec={"configuration": {"ssh_config": {"hosts": [host]}}})

    page = console.read(instance.fleet)

    assert "the-public-key" in page
    assert "the-private-key" not in page


@pytest.mark.parametrize("model", [Fleet, Instance])
def test_a_list_makes_as_many_queries_for_ten_rows_as_for_one(console, admin, instance, model):
    few = console.list_queries(model)
    for number in range(9):
        add_machine(create_project(f"project-{number}", owner=admin, actor=None))

    many = console.list_queries(model)

    assert len(many) == len(few)
    assert not any('"spec"' in query for query in many)


def map_of(console, row):
    sections = console.get(row_url(row)).context["sections"]
    hosts = next(section for section in sections if section.title == "Map").hosts
    return {host.name: [(it.count, it.holder and it.holder.url) for it in host.stretches] for host in hosts}


def test_the_map_shows_who_holds_each_block(console, api, estate):
    host = estate.add_host(blocks=8, gpus=8, cpus=64, memory_gb=512)
    runs = []
    for gpus in (1, 2, 4):
        runs.append(api.submit(resources={"gpu": gpus}))
        estate.settle()
    estate.end(runs[1])
    estate.add_host(blocks=2)
    small, _, large = (row_url(Run(id=run["id"])) for run in runs)
    held = {"rack-0": [(1, small), (2, None), (4, large), (1, None)]}

    assert map_of(console, host.fleet) == held | {"rack-1": [(2, None)]}
    assert map_of(console, host) == held

    Instance.objects.update(name=MARKUP, hostname=MARKUP)
    Run.objects.filter(id=runs[0]["id"]).update(name=MARKUP)
    assert console.shows_markup_as_text(row_url(host.fleet))


def test_a_fleets_tiles_and_tables_count_every_host(console, api, estate):
    *_, faulty = (estate.add_host(blocks=2, gpus=2, price=3) for _ in range(3))
    Instance.objects.filter(id=faulty.id).update(problems=["GPU 1 is hot"])
    api.submit(resources={"gpu": 2})
    estate.settle()

    tiles, _, tables, *_ = console.get(row_url(faulty.fleet)).context["sections"]

    problems, holders = tables.sections
    assert [tile.value for tile in tiles.tiles] == [3, 6, 6, "$9.00", 1]
    assert [row[-1] for row in (*problems.rows, *holders.rows)] == ["GPU 1 is hot", 2]


def test_a_fleets_page_makes_as_many_queries_for_many_busy_hosts_as_for_one(console, api, estate):
    def queries_with_more(hosts):
        for _ in range(hosts):
            fleet = estate.add_host().fleet
            api.submit()
        estate.settle()
        return len(console.queries_of(row_url(fleet)))

    assert queries_with_more(1) == queries_with_more(5)


@pytest.mark.parametrize(("role", "prices"), [("admin", [0, 12.5]), ("manager", [0, 0])])
def test_a_projects_admin_prices_the_chosen_hosts(api_as, estate, role, prices):
    api_as("ann", role)
    _, chosen = estate.add_host(), estate.add_host()

    Console(User.objects.get(name="ann")).act("set_price", chosen.fleet, hosts=[chosen.id], price="12.5")

    assert [row.hourly_price for row in Instance.objects.order_by("number")] == prices


def test_a_gone_instance_never_stands_for_the_next_with_its_number(console, project, estate, instance):
    console.act("remove", instance)
    estate.let_hosts_leave()
    successor = add_machine(project)

    assert "gone already" in text_of(console.act("remove", instance))
    assert (successor.number, Instance.objects.get(id=successor.id).status) == (instance.number, "idle")


def test_a_launch_is_shown_only_to_its_projects_members(sky, api_as):
    sky.apply(nodes=1)
    sky.work()
    api_as("vera", "viewer"), api_as("sam")
    viewer, stranger = (Console(User.objects.get(name=name)) for name in ("vera", "sam"))
    launch = Launch.objects.get()

    assert launch.machine_id in viewer.read(launch)
    assert row_url(launch) in viewer.read(launch.instance)
    assert stranger.rows(Launch) == []
