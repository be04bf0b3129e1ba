from datetime import UTC, datetime, timedelta

import pytest
from django.utils import timezone

from dstackd.core.models import Project, User
from dstackd.usage.models import Entry, Reading
from dstackd.usage.overview import Level, load_overview
from dstackd.usage.readings import PERIODS, add_look, load_history
from fleets.models import Instance
from fleets.models.volumes import Volume
from runs.models import Job, Run
from tests.support.browser import MARKUP, Console, text_of
from tests.support.estate import Estate
from tests.support.showcase import fill_showcase

NOON = datetime(2026, 5, 1, 12, tzinfo=UTC)
PATIENT = {"on_events": ["no-capacity"], "duration": "1d"}


def sections(console, **query):
    """By title, with the tiles as a mapping."""
    found = {}
    for section in console.get("/admin/", query).context["sections"]:
        for each in getattr(section, "sections", [section]):
            found[each.title or "Tiles"] = each if each.title else {it.label: it.value for it in each.tiles}
    return found


def test_each_gpu_is_busy_idle_changing_or_down(api, admin, estate, account):
    hosts = {}
    for name in ("well", "unhealthy", "unreachable", "short"):
        hosts[name] = estate.add_host(name, gpus=4, blocks=4, price=1)
        estate.start(api.submit(fleets=[name], resources={"gpu": 1}))
    local = estate.add_host("local", gpus=1)
    Instance.objects.filter(id=local.id).update(total_blocks=4)  # Only one of them has the GPU.
    estate.start(api.submit(fleets=["local"], resources={"gpu": 1}))
    for name in ("booting", "pending", "gone"):
        hosts[name] = estate.add_host(name, gpus=8, price=10)
    for name, fields in {
        "unhealthy": {"health": "failure"},
        "unreachable": {"unreachable": True},
        "short": {"health": "failure", "had_gpus": 6},
        "booting": {"status": "provisioning", "requisition": {}},
        "pending": {"status": "pending", "requisition": {}},
        "gone": {"status": "terminated"},
    }.items():
        Instance.objects.filter(id=hosts[name].id).update(**fields)
    Volume.objects.create(project=estate.project, account=account, user=admin, spec={}, price=0.5)

    overview = load_overview(Project.objects.all())

    assert overview.total == Level(busy=4, idle=3, changing=8, down=3 + 4 + 5, spend=14.5)
    assert overview.gpus_by_type == {"H100:80GB": {"busy": 4, "idle": 3, "changing": 8, "down": 12}}
    assert sorted(map(str, overview.down_hosts)) == ["short-0", "unhealthy-0", "unreachable-0"]


def test_the_queue_is_in_order_with_reasons_and_failures_have_their_cause(api, admin, estate):
    estate.add_host(gpus=1)
    estate.end(api.submit(name="crashed"), exit_status=3)
    estate.end(api.submit(name="fine"))
    estate.end(api.submit(name="retried", retry={"on_events": ["error"]}), exit_status=1)
    Run.objects.filter(name="retried").update(resume_at=timezone.now() + timedelta(hours=2, minutes=30))
    estate.start(api.submit(name="holder"))
    api.submit(name="later", retry=PATIENT)
    api.submit(name="urgent", retry=PATIENT, priority=90)
    api.submit(name="nightly", schedule={"cron": "0 0 1 1 *"})
    estate.settle()
    console = Console(admin)

    shown = sections(console)

    def rows(title):
        return [(row[0].split(">")[1].removesuffix("</a"), row[1][:24]) for row in shown[title].rows]

    assert rows("Queue") == [
        ("urgent", "All matching instances a"),
        ("retried", "Its next retry is in 2 h"),
        ("later", "All matching instances a"),
    ]
    assert (shown["Tiles"]["Runs queued"], rows("Recent failures")) == (
        "3",
        [("crashed", "Exited with status 3.")],
    )
    Job.objects.update(message=MARKUP, waits_for=MARKUP)
    Instance.objects.update(health="failure", problems=[MARKUP])
    assert console.shows_markup_as_text("/admin/")


def test_a_member_sees_only_their_projects_and_not_the_servers_health(
    api, admin, estate, other_project, viewer
):
    estate.add_host(gpus=2, price=3)
    other = Estate(other_project)
    other.add_host("theirs", gpus=8, price=50)
    other.end(api.using(project="other").submit(name="their-failure"), exit_status=1)
    api.using(project="other").submit(name="their-wait")
    Instance.objects.filter(project=other_project).update(unreachable=True)
    for project, cost in ((estate.project, 7), (other_project, 900)):
        Entry.objects.create(day=timezone.now().date(), project=project, kind="idle", cost=cost)
        Entry.objects.create(day="2020-01-01", project=project, kind="idle", cost=cost)
    add_look(load_overview(Project.objects.all()).by_project, now=timezone.now())

    mine, everything = sections(viewer, period="week"), sections(Console(admin), period="unheard of")

    assert list(mine["Tiles"].values()) == ["0", "2", "0", "0", "$3.00", "$7.00"]
    assert list(everything["Tiles"].values()) == ["0", "2", "8", "1", "$53.00", "$907.00"]
    spends = [shown["Spend per hour"].series[0].values for shown in (mine, everything)]
    assert [(len(values), set(values)) for values in spends] == [(169, {None, 3}), (289, {None, 53})]
    assert "their" not in text_of(viewer.get("/admin/")).partition('id="home"')[2]
    assert "Server" not in mine
    assert next(iter(everything)) == "Server"  # No beat runs here, and that comes before all else.
    assert {check.name: check.is_ok for check in everything["Server"].parts}.items() >= {
        "Database": True,
        "Beat": False,
    }.items()


def test_a_new_servers_home_says_what_to_do_first(api, api_as, admin, viewer):
    api_as("new")
    console = Console(admin)

    assert "dstack project add --name main --url http://testserver --token" in text_of(console.get("/admin/"))
    assert "starting a run takes the role" in text_of(viewer.get("/admin/"))
    assert "You are in no project yet" in text_of(Console(User.objects.get(name="new")).get("/admin/"))
    api.submit()
    assert "First steps" not in sections(console)


def test_a_point_is_the_mean_of_its_looks_and_time_without_any_is_a_gap(project, other_project):
    add_look({project.id: Level(busy=4), other_project.id: Level(busy=10)}, now=NOON)
    add_look({project.id: Level(busy=8, spend=3)}, now=NOON + timedelta(minutes=1))
    add_look({}, now=NOON + timedelta(minutes=10))

    def points(period, *projects):
        history = load_history(PERIODS[period], [it.id for it in projects], now=NOON + timedelta(minutes=11))
        return list(history.values())

    assert points("day", project)[-4:] == [None, Level(busy=6, spend=1.5), None, Level()]
    assert points("day", project, other_project)[-3] == Level(busy=11, spend=1.5)
    assert points("month", project)[-2:] == [None, Level(busy=4, spend=1)]


def test_readings_are_thinned_with_age(project):
    for days in (31, 8, 2, 0):
        add_look({project.id: Level(busy=1)}, now=NOON - timedelta(days=days))

    ages = {
        name: sorted((NOON - reading.start).days for reading in Reading.objects.filter(step=period.step))
        for name, period in PERIODS.items()
    }
    assert ages == {"day": [0], "week": [0, 2], "month": [0, 2, 8]}


def test_both_pages_show_the_showcase_in_as_many_queries_as_one_host(api, admin, estate):
    estate.add_host(gpus=1, price=0)
    estate.end(api.submit(), exit_status=1)
    Instance.objects.update(unreachable=True)
    console = Console(admin)

    def count_queries(url):
        return len(console.queries_of(url))

    urls = ("/admin/", "/admin/usage/?group_by=user&group_by=project")
    few = list(map(count_queries, urls))
    fill_showcase(days=1)

    assert list(map(count_queries, urls)) == few
    shown = sections(console)
    assert sum(count for _, count, _ in shown["GPUs by type"].bars) == 201
    assert (shown["Tiles"]["GPUs down"], shown["Tiles"]["Runs queued"]) == ("13", "4")
    assert min(filter(None, shown["Spend per hour"].series[0].values)) == pytest.approx(378.8)
