"""The usage page, and its CSV."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseBadRequest
from django.urls import reverse

import dstackd.usage.allowances.admin  # noqa: F401  # Django looks only here for this app's pages.
from dstackd.core.admin.cells import dollars, moment
from dstackd.core.admin.pages import page, render
from dstackd.core.admin.sections import Chart, Columns, Section, Series, Tile, Tiles
from dstackd.usage.forms import GROUPING_NAMES, UsageForm
from dstackd.usage.ledger import recorded_until
from dstackd.usage.metering import Amounts
from dstackd.usage.models import Entry
from dstackd.usage.reports import TIMES, Grouping, Row, summarize
from dstackd.usage.spreadsheets import as_csv

MAX_ROWS = 200
MAX_SERIES = 7

_BLANKS = {Grouping.USER: "no user", Grouping.GPU: "no GPU"}


@dataclass(frozen=True)
class Breakdown:
    template: ClassVar[str] = "admin/usage_rows.html"

    headers: Sequence[str]
    rows: Sequence[tuple[Sequence[tuple[str, bool]], Sequence[str]]]  # Labels, with whether each is a blank.
    total: Sequence[str]
    is_cut: bool
    title: str = ""


@page("usage/", "usage")
def usage(request: HttpRequest) -> HttpResponse:
    form = UsageForm(request)
    until = recorded_until()
    return render(
        request,
        "admin/usage.html",
        "Usage",
        form=form,
        sections=_sections(form) if form.is_valid() else [],
        csv_url=f"{reverse('admin:usage_csv')}?{request.GET.urlencode()}",
        recorded_until=until and moment(until),
    )


@page("usage/csv/", "usage_csv")
def usage_csv(request: HttpRequest) -> HttpResponse:
    form = UsageForm(request)
    if not form.is_valid():
        problems = [problem for of_field in form.errors.values() for problem in of_field]
        return HttpResponseBadRequest("\n".join(map(str, problems)), content_type="text/plain; charset=utf-8")
    return HttpResponse(
        as_csv(form.groupings, summarize(form.entries, form.groupings)),
        content_type="text/csv; charset=utf-8",
        headers={"Content-Disposition": 'attachment; filename="usage.csv"'},
    )


def _sections(form: UsageForm) -> list[Section]:
    step = Grouping.DAY if form.is_one_month or Grouping.DAY in form.groupings else Grouping.MONTH
    split = next((grouping for grouping in form.groupings if grouping not in TIMES), Grouping.KIND)
    points = summarize(form.entries, [step, split])
    by_time: defaultdict[str, Amounts] = defaultdict(Amounts)
    for labels, amounts in reversed(points):
        by_time[_text(labels, step)] = by_time[_text(labels, step)].plus(amounts)
    total = reduce(Amounts.plus, by_time.values(), Amounts())
    charts = [_cost_chart(points, list(by_time), step, split), _hours_chart(by_time)]
    if form.is_one_month:
        charts = [replace(chart, along=[day[-2:] for day in by_time]) for chart in charts]
    return [_tiles(total), Columns(charts), _breakdown(form.entries, form.groupings, total)]


def _tiles(total: Amounts) -> Tiles:
    held, offered = total.gpu_hours, total.gpu_hours + total.idle_gpu_hours
    unused = f"{dollars(total.unused_cost)}; samples cover {_percent(total.sampled_gpu_hours, held)}"
    return Tiles(
        [
            Tile("Cost", dollars(total.cost), "machines, volumes and gateways"),
            Tile("GPU-hours in jobs", _hours(held), f"{_percent(held, offered)} of all", "busy"),
            Tile("GPU-hours held, but unused", _hours(total.unused_gpu_hours), unused, "waiting"),
            Tile(
                "GPU-hours with no job",
                _hours(total.idle_gpu_hours),
                f"idle machines cost {dollars(total.idle_cost)}",
                "good",
            ),
        ]
    )


def _cost_chart(points: Sequence[Row], along: Sequence[str], step: Grouping, split: Grouping) -> Chart:
    costs: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for labels, amounts in points:
        costs[_text(labels, split)][_text(labels, step)] = amounts.cost
    dearest = sorted(costs, key=lambda name: -sum(costs[name].values()))
    groups = [(name, [name]) for name in dearest[:MAX_SERIES]]
    if others := dearest[MAX_SERIES:]:
        groups.append((f"{len(others)} more" if others[1:] else others[0], others))
    series = [
        Series(label, [round(sum(costs[name].get(time, 0) for name in names), 2) for time in along])
        for label, names in groups
    ]
    name = "GPU type" if split is Grouping.GPU else split
    return Chart(f"Cost by {name}", along, series, unit="$", is_stacked=True)


def _hours_chart(by_time: dict[str, Amounts]) -> Chart:
    times = by_time.values()
    series = [
        Series(
            "used, or not sampled", [round(it.gpu_hours - it.unused_gpu_hours, 1) for it in times], "busy"
        ),
        Series("held, but unused", [round(it.unused_gpu_hours, 1) for it in times], "waiting"),
        Series("with no job", [round(it.idle_gpu_hours, 1) for it in times], "good"),
    ]
    return Chart("GPU-hours", list(by_time), series, is_stacked=True)


def _breakdown(entries: QuerySet[Entry], groupings: Sequence[Grouping], total: Amounts) -> Breakdown:
    rows = summarize(entries, groupings, limit=MAX_ROWS + 1) if groupings else []
    return Breakdown(
        headers=[GROUPING_NAMES[grouping] for grouping in groupings] or [""],
        rows=[
            ([(_text(labels, each), labels[each] is None) for each in groupings], _figures(amounts))
            for labels, amounts in rows[:MAX_ROWS]
        ],
        total=_figures(total),
        is_cut=len(rows) > MAX_ROWS,
    )


def _figures(amounts: Amounts) -> list[str]:
    hours = amounts.gpu_hours, amounts.unused_gpu_hours, amounts.idle_gpu_hours
    costs = amounts.cost, amounts.unused_cost, amounts.idle_cost
    return [*(_hours(it) if it else "-" for it in hours), *(dollars(it) if it else "-" for it in costs)]


def _text(labels: dict[Grouping, str | None], grouping: Grouping) -> str:
    return labels[grouping] or _BLANKS[grouping]


def _hours(hours: float) -> str:
    return f"{hours:,.1f}"


def _percent(part: float, whole: float) -> str:
    return f"{part / whole if whole else 0:.0%}"
