import csv
from datetime import date

import pytest
from django.utils import timezone

from dstackd.core.models import Project
from dstackd.usage.admin import MAX_ROWS
from dstackd.usage.metering import Amounts
from dstackd.usage.models import Entry
from dstackd.usage.reports import Grouping
from dstackd.usage.spreadsheets import as_csv
from tests.support.browser import MARKUP, Console, text_of

PAGE, CSV = "/admin/usage/", "/admin/usage/csv/"
ALL_TIME = {"first_month": "", "last_month": ""}


@pytest.fixture
def entries(project, other_project, admin):
    def add(day, project, user, kind, **amounts):
        Entry.objects.create(day=day, project=project, user=user, kind=kind, gpu="H100:80GB", **amounts)

    add("2025-11-30", project, admin, "job", gpu_hours=1, cost=1)
    add("2025-12-01", project, admin, "job", gpu_hours=10, unused_gpu_hours=4, cost=20, unused_cost=8)
    add("2025-12-31", project, None, "idle", idle_gpu_hours=150, cost=300, idle_cost=300)
    add("2026-01-01", other_project, admin, "job", gpu_hours=2000, cost=4000)


def costs(api, **body):
    usage = api.post("/api/usage/get", body)
    assert usage["total"]["cost"] == sum(row["cost"] for row in usage["rows"])
    return [(*(row[name] for name in body["group_by"]), row["cost"]) for row in usage["rows"]]


def test_the_api_groups_and_takes_a_range_of_months(api, entries):
    assert costs(api, group_by=["month", "project"]) == [
        ("2026-01", "other", 4000),
        ("2025-12", "main", 320),
        ("2025-11", "main", 1),
    ]
    assert costs(
        api, group_by=["user", "gpu", "kind", "day"], first_month="2025-12", last_month="2025-12"
    ) == [
        (None, "H100:80GB", "idle", "2025-12-31", 300),
        ("admin", "H100:80GB", "job", "2025-12-01", 20),
    ]
    assert costs(api, group_by=[], project_names=["main", "nowhere"]) == [(321,)]
    assert costs(api, group_by=["user", "user"], first_month="2030-01") == []


def test_the_api_says_what_is_wrong_with_a_range(api):
    assert "as in 2026-01" in api.refused("/api/usage/get", {"first_month": "2026-13"}, status=422).message
    assert (
        "Swap them"
        in api.refused("/api/usage/get", {"first_month": "2026-02", "last_month": "2026-01"}).message
    )


def test_members_get_only_their_projects_and_global_admins_also_deleted_ones(api, api_as, viewer, entries):
    assert costs(api_as("reader", "viewer"), group_by=["project"]) == [("main", 321)]
    assert costs(api_as("stranger"), group_by=["project"], project_names=["main"]) == []
    page = text_of(viewer.get(PAGE, ALL_TIME | {"group_by": "project"}))
    assert [text in page for text in ("$321.00", ">other<", "4,000")] == [True, False, False]
    assert "other" not in viewer.get(CSV, ALL_TIME | {"group_by": "project"}).text
    assert viewer.get(CSV, {"project": "other"}).status_code == 400

    Project.objects.filter(name="other").update(deleted_at=timezone.now())
    assert costs(api, group_by=["project"]) == [("other", 4000), ("main", 321)]


def test_the_page_has_totals_charts_and_rows_and_the_csv_the_same_rows(admin, entries):
    console, query = Console(admin), {"first_month": "2025-11", "last_month": "2025-12", "group_by": "user"}

    page = console.get(PAGE, query)

    tiles, charts, table = page.context["sections"]
    assert [tile.value for tile in tiles.tiles] == ["$321.00", "11.0", "4.0", "150.0"]
    assert [(chart.along, {it.label: it.values for it in chart.series}) for chart in charts.sections] == [
        (["2025-11", "2025-12"], {"no user": [0, 300], "admin": [1, 20]}),
        (
            ["2025-11", "2025-12"],
            {"used, or not sampled": [1, 6], "held, but unused": [0, 4], "with no job": [0, 150]},
        ),
    ]
    assert [figures for _, figures in table.rows] == [
        ["-", "-", "150.0", "$300.00", "-", "$300.00"],
        ["11.0", "4.0", "-", "$21.00", "$8.00", "-"],
    ]
    assert console.get(page.context["csv_url"]).text.splitlines() == [
        "user,gpu_hours,sampled_gpu_hours,unused_gpu_hours,idle_gpu_hours,cost,unused_cost,idle_cost",
        ",0.0000,0.0000,0.0000,150.0000,300.0000,0.0000,300.0000",
        "admin,11.0000,0.0000,4.0000,0.0000,21.0000,8.0000,0.0000",
    ]


def test_a_long_table_is_cut_but_not_its_total_its_chart_or_the_csv(admin, project):
    count, today = MAX_ROWS + 1, timezone.now().date()
    Entry.objects.bulk_create(
        Entry(day=today, project=project, kind="idle", gpu=f"G{it}", cost=1) for it in range(count)
    )
    console = Console(admin)

    _, charts, table = console.get(PAGE, {"group_by": "gpu"}).context["sections"]

    assert (len(table.rows), table.is_cut, table.total[3]) == (MAX_ROWS, True, f"${count}.00")
    assert sum(series.values[0] for series in charts.sections[0].series) == count
    assert len(console.get(CSV, {"group_by": "gpu"}).text.splitlines()) == 1 + count
    assert f"${count}.00" in text_of(console.get(PAGE))


@pytest.mark.parametrize(
    ("query", "saying"),
    [
        ({"first_month": "March"}, "'March' is not a month. Write it as in 2026-01."),
        ({"first_month": "2026-02", "last_month": "2026-01"}, "is after the last, 2026-01. Swap them."),
        ({"first_month": "2026-02", "group_by": "colour"}, "colour is not one of the available choices"),
    ],
)
def test_a_form_error_keeps_what_was_typed(admin, query, saying):
    console = Console(admin)

    page = text_of(console.get(PAGE, query))

    assert saying in page
    assert f'value="{query["first_month"]}"' in page
    assert saying in console.get(CSV, query).text


def test_what_a_host_calls_its_gpu_stays_text(admin, project):
    for name in (MARKUP, "=1+1"):
        Entry.objects.create(day=date(2026, 1, 1), project=project, kind="idle", gpu=name, cost=1)
    console = Console(admin)

    assert console.shows_markup_as_text(f"{PAGE}?group_by=gpu")
    assert "\r\n'=1+1," in console.get(CSV, {"group_by": "gpu"}).text


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        *((f"{sign}1", f"'{sign}1") for sign in "=+-@\uff1d"),
        (" =1", "' =1"),
        ("\t=1", "'\t'=1"),
        ("a;=1", "a;'=1"),
        ('a,"=1', 'a,"=1'),
        ("ann-lee@example.com", "ann-lee@example.com"),
    ],
)
def test_a_cell_never_starts_a_formula(text, cell):
    written = as_csv([Grouping.USER], [({Grouping.USER: text}, Amounts())])

    assert list(csv.reader(written.splitlines()))[1][0] == cell
