"""The console's first page: how the visitor's projects stand, and how they got there."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import ClassVar

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html

from dstackd.console.admin.first_steps import first_steps
from dstackd.console.admin.run_lists import failures_table, queue_table
from dstackd.core.access import visible_projects
from dstackd.core.admin.cells import Tone, dollars
from dstackd.core.admin.pages import actor_of, page, render
from dstackd.core.admin.sections import Chart, Columns, Section, Series, Tile, Tiles, link
from dstackd.core.models import Project, User
from dstackd.core.specs.sharing import month_of
from dstackd.monitoring.health import Check, check_loops, check_parts
from dstackd.usage.overview import Level, Overview, load_overview
from dstackd.usage.readings import PERIODS, Period, load_history
from dstackd.usage.reports import entries_for, total_of
from fleets.models import Instance

MAX_DOWN_HOSTS = 4

_TONES: dict[str, Tone] = {
    "busy": "busy",
    "idle": "good",
    "changing": "waiting",
    "cordoned": "quiet",
    "down": "bad",
}
_LABELS = {state: state for state in _TONES} | {"changing": "starting or leaving"}


@dataclass(frozen=True)
class GpuTypes:
    template: ClassVar[str] = "admin/home/gpus.html"

    bars: Sequence[tuple[str, int, Sequence[tuple[int, str, Tone]]]]  # A type, its count, and its parts.
    down_hosts: Sequence[tuple[str, str | None, Tone]]
    more_down_hosts: int
    title: str = "GPUs by type"


@dataclass(frozen=True)
class ServerHealth:
    template: ClassVar[str] = "admin/home/health.html"

    parts: Sequence[Check]
    loops: Sequence[Check]
    title: str = "Server"

    @property
    def is_ok(self) -> bool:
        return all(check.is_ok for check in (*self.parts, *self.loops))


@page("", "index")
def home(request: HttpRequest) -> HttpResponse:
    user, now = actor_of(request), timezone.now()
    period = chosen if (chosen := request.GET.get("period", "")) in PERIODS else "day"
    projects = visible_projects(user)
    overview = load_overview(projects)
    sections: list[Section] = list(first_steps(request, projects, has_machines=bool(overview.levels)))
    health = [ServerHealth(check_parts(), check_loops())] if user.is_global_admin else []
    has_figures = bool(overview.levels) or not sections
    if health and not (has_figures and health[0].is_ok):  # While a part is down, the figures may be stale.
        sections.append(health.pop())
    if has_figures:
        sections += [
            _tiles(user, overview.total, now),
            Columns(_charts(projects, PERIODS[period], now)),
            Columns([_gpu_types(overview), queue_table(projects, int(overview.total.queued), now)]),
            Columns([failures_table(projects, now), *health]),
        ]
    return render(request, "admin/home.html", "Home", sections=sections, periods=list(PERIODS), period=period)


def _tiles(user: User, level: Level, now: datetime) -> Tiles:
    month = month_of(now)
    spent = total_of(entries_for(user, month, month))
    gpus = level.busy + level.idle + level.changing + level.cordoned + level.down
    usage_url = (
        f"{reverse('admin:usage')}?first_month={month:%Y-%m}&last_month={month:%Y-%m}&group_by=project"
    )
    hours = format_html('<a href="{}">{} GPU-hours</a>', usage_url, f"{spent.gpu_hours:,.0f}")
    changing = f"and {level.changing:,} {_LABELS['changing']}" if level.changing else "free for jobs"
    return Tiles(
        [
            Tile(
                "GPUs busy", f"{level.busy:,}", f"{level.busy / gpus:.0%} of {gpus:,}" if gpus else "", "busy"
            ),
            Tile("GPUs idle", f"{level.idle:,}", changing, "good"),
            Tile("GPUs down", f"{level.down:,}", "unreachable or faulty", "bad" if level.down else None),
            Tile("Runs queued", f"{level.queued:,}", "waiting to start", "waiting" if level.queued else None),
            Tile("Spend per hour", dollars(level.spend), f"${level.spend * 24:,.0f} a day"),
            Tile("This month", dollars(spent.cost) if spent.cost < 1000 else f"${spent.cost:,.0f}", hours),
        ]
    )


def _charts(projects: QuerySet[Project], period: Period, now: datetime) -> list[Chart]:
    history = load_history(period, projects.values_list("id", flat=True), now=now)
    along = list(history) if any(history.values()) else []

    def series(field: str, label: str, tone: Tone | None = None) -> Series:
        return Series(label, [level and round(getattr(level, field), 2) for level in history.values()], tone)

    states = [series(state, _LABELS[state], tone) for state, tone in _TONES.items()]
    shown = [each for each in states if any(each.values)] or states[:1]
    return [
        Chart("GPUs", along, shown, is_stacked=True, highest=4),
        Chart("Runs queued", along, [series("queued", "runs", "waiting")], is_stacked=True, highest=4),
        Chart("Spend per hour", along, [series("spend", "spend")], unit="$", is_stacked=True, highest=1),
    ]


def _gpu_types(overview: Overview) -> GpuTypes:
    by_type: Mapping[str, Counter[str]] = overview.gpus_by_type
    bars = [
        (name, states.total(), [(states[it], _LABELS[it], tone) for it, tone in _TONES.items() if states[it]])
        for name, states in sorted(by_type.items(), key=lambda item: (-item[1].total(), item[0]))
    ]
    hosts = {"down": overview.down_hosts, "cordoned": overview.cordoned_hosts}
    down = [(host, _TONES[state]) for state in hosts for host in sorted(hosts[state], key=str)]
    shown = [(link(Instance, host.id, host), host.trouble, tone) for host, tone in down[:MAX_DOWN_HOSTS]]
    return GpuTypes(bars, shown, len(down) - len(shown))
