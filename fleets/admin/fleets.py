from collections.abc import Collection
from functools import partial
from typing import Any

from django.contrib import admin
from django.db.models import Count, Q, QuerySet
from django.http import HttpRequest, HttpResponse

from dstackd.core.admin.base import ProjectFilter
from dstackd.core.admin.pages import actor_of, has_role
from dstackd.core.admin.sections import Columns, Section, spec_section
from dstackd.core.errors import Refused
from dstackd.core.models import ProjectRole
from dstackd.core.text import quoted
from fleets.actions import delete_fleets
from fleets.admin.host_forms import AddHostsForm, ChooseHostsForm, FleetPriceForm
from fleets.admin.host_map import map_sections
from fleets.admin.host_summary import load_hosts, load_troubled, problems_table, summary_tiles
from fleets.admin.instances import remove_instances, set_price
from fleets.admin.live import LiveAdmin
from fleets.hosts import add_hosts
from fleets.models import Fleet, FleetKind, Instance
from fleets.statuses import FleetStatus, InstanceStatus

_ACTIONS_OF_KIND: dict[str, Collection[str]] = {
    FleetKind.SSH: ("add_hosts", "remove_hosts", "set_price", "delete"),
    FleetKind.CLOUD: ("remove_hosts", "delete"),
    FleetKind.LOCAL: ("set_price", "delete"),
    FleetKind.GATEWAY: (),
}


@admin.register(Fleet)
class FleetAdmin(LiveAdmin[Fleet]):
    list_display = ("name", "project", "status_badge", "kind", "instance_count", "busy_count", "created_at")
    list_select_related = ("project",)
    list_filter = ("status", ("project", ProjectFilter), "kind")
    search_fields = ("name", "project__name")
    ordering = ("-created_at", "-id")
    actions = ("add_hosts", "remove_hosts", "set_price", "delete")
    action_roles = {"set_price": ProjectRole.ADMIN}
    fields = (
        *("project", "status_badge", "status_message"),
        *("kind", "is_cluster", "is_autocreated", "created_at", "id"),
    )
    big_columns = ("spec",)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Fleet]:
        counts = {
            "instance_count": Count("instances", filter=~Q(instances__status=InstanceStatus.TERMINATED)),
            "busy_count": Count("instances", filter=Q(instances__status=InstanceStatus.BUSY)),
        }
        return super().get_queryset(request).annotate(**counts)

    def has_ended(self, row: Fleet) -> bool:
        return row.status == FleetStatus.TERMINATED

    def buttons(self, row: Fleet) -> Collection[str]:
        return _ACTIONS_OF_KIND[row.kind] if row.status == FleetStatus.ACTIVE else ()

    def facts(self, request: HttpRequest, row: Fleet) -> list[Section]:
        hosts = _hosts_of(row)
        host_map, holders = map_sections(hosts)
        troubled = load_troubled(hosts)
        tables = Columns([problems_table(troubled), holders])
        return [summary_tiles(hosts, len(troubled)), host_map, tables, *super().facts(request, row)]

    def sections(self, request: HttpRequest, row: Fleet) -> list[Section]:
        return [
            self.table_of(Instance, request, row),
            *super().sections(request, row),
            spec_section(row.spec),
        ]

    @admin.display(description="instances", ordering="instance_count")
    def instance_count(self, fleet: Any) -> int:
        return int(fleet.instance_count)

    @admin.display(description="busy", ordering="busy_count")
    def busy_count(self, fleet: Any) -> int:
        return int(fleet.busy_count)

    @admin.action(description="Add hosts")
    def add_hosts(self, request: HttpRequest, selected: QuerySet[Fleet]) -> HttpResponse | None:
        fleet, actor = self._chosen(selected, "add_hosts"), actor_of(request)

        def add(form: AddHostsForm) -> str:
            hosts = form.hosts()
            add_hosts(fleet.project, fleet.name, hosts, actor=actor)
            return f"Setting up {quoted(host.hostname for host in hosts)}."

        may_borrow_key = has_role(request, ProjectRole.ADMIN, fleet.project_id)
        return self.ask_for(
            request, selected, partial(AddHostsForm, actor=actor, may_borrow_key=may_borrow_key), add
        )

    @admin.action(description="Remove hosts")
    def remove_hosts(self, request: HttpRequest, selected: QuerySet[Fleet]) -> HttpResponse | None:
        fleet = self._chosen(selected, "remove_hosts")
        hosts = [host for host in load_hosts(_hosts_of(fleet)) if host.status != InstanceStatus.TERMINATING]

        def remove(form: ChooseHostsForm) -> str:
            return remove_instances(request, fleet, form.chosen())

        return self.ask_for(request, selected, partial(ChooseHostsForm, instances=hosts), remove)

    @admin.action(description="Set price")
    def set_price(self, request: HttpRequest, selected: QuerySet[Fleet]) -> HttpResponse | None:
        fleet = self._chosen(selected, "set_price")
        hosts = [host for host in load_hosts(_hosts_of(fleet)) if not host.termination_reason]

        def price(form: FleetPriceForm) -> str:
            return set_price(request, fleet, form.chosen(), form.cleaned_data["price"])

        return self.ask_for(
            request, selected, partial(FleetPriceForm, instances=hosts, are_ticked=True), price
        )

    @admin.action(description="Delete")
    def delete(self, request: HttpRequest, selected: QuerySet[Fleet]) -> HttpResponse | None:
        return self.delete_by_name(request, selected, delete_fleets, "Their instances are terminated.")

    def _chosen(self, selected: QuerySet[Fleet], action: str) -> Fleet:
        fleet = self.only_one(selected)
        if action not in self.buttons(fleet):
            raise Refused(
                f"'{self.label_of(action)}' is not for {fleet.status} {fleet.kind} fleets, such as '{fleet}'."
            )
        return fleet


def _hosts_of(fleet: Fleet) -> QuerySet[Instance]:
    return Instance.objects.filter(fleet_id=fleet.id, is_shown=True)
