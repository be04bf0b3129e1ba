from collections.abc import Collection

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from dstackd.core.admin.base import ProjectFilter, ReadOnlyAdmin
from dstackd.core.admin.cells import badge
from dstackd.core.admin.pages import actor_of
from dstackd.core.admin.sections import Section, Table, link, spec_section
from dstackd.core.errors import Refused
from dstackd.core.models import ProjectRole
from fleets.gateways.actions import delete_gateways, set_default_gateway
from fleets.models import Instance
from fleets.models.gateways import Gateway


@admin.register(Gateway)
class GatewayAdmin(ReadOnlyAdmin[Gateway]):
    action_role = ProjectRole.ADMIN
    list_display = ("name", "project", "backend", "region", "state", "domain", "address", "is_default")
    list_select_related = ("project", "account")
    list_filter = ("status", ("project", ProjectFilter))
    search_fields = ("name", "project__name", "address", "status_message")
    ordering = ("-created_at", "-id")
    actions = ("make_default", "delete")
    fields = (
        "project",
        "user",
        "state",
        "status_message",
        "backend",
        "region",
        "domain",
        "address",
        "machine",
        "is_default",
        "created_at",
        "deleted_at",
        "id",
    )

    def buttons(self, row: Gateway) -> Collection[str]:
        return () if row.is_deleting else ("delete",) if row.is_default else self.actions

    def sections(self, request: HttpRequest, row: Gateway) -> list[Section]:
        serving = list(row.upstreams.filter(is_serving=True).values_list("owner_id", flat=True))
        sites = [(it.url, serving.count(it.id), it.problem or "-") for it in row.sites.order_by("name")]
        return [
            Table("Services", ("address", "replicas serving", "problem"), sites),
            spec_section(row.spec),
            *super().sections(request, row),
        ]

    @admin.display(ordering="account__name")
    def backend(self, gateway: Gateway) -> str:
        return gateway.account.name

    @admin.display(description="status", ordering="status")
    def state(self, gateway: Gateway) -> str:
        return badge(
            "deleted" if gateway.deleted_at else "being deleted" if gateway.is_deleting else gateway.status
        )

    def domain(self, gateway: Gateway) -> str:
        return gateway.spec.get("domain") or "-"

    def machine(self, gateway: Gateway) -> str:
        instance = Instance.objects.filter(fleet_id=gateway.fleet_id).order_by("created_at").last()
        return link(Instance, instance.id, f"{instance} ({instance.status})") if instance else "-"

    @admin.action(description="Make default")
    def make_default(self, request: HttpRequest, selected: QuerySet[Gateway]) -> None:
        gateways = list(selected.filter(is_deleting=False))
        if len(gateways) != 1:
            raise Refused("Select one gateway that is not being deleted.")
        set_default_gateway(gateways[0].project, gateways[0].name, actor=actor_of(request))
        self.message_user(request, f"Gateway '{gateways[0]}' is now the default.")

    @admin.action(description="Delete")
    def delete(self, request: HttpRequest, selected: QuerySet[Gateway]) -> HttpResponse | None:
        return self.delete_by_name(
            request, selected, delete_gateways, "The services that they serve will fail."
        )
