from collections.abc import Collection, Sequence
from typing import Any, cast

from django.contrib import admin
from django.db import transaction
from django.db.models import Count, OuterRef, QuerySet, Subquery
from django.dispatch import Signal
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html_join

from dstackd.core.admin.base import ProjectFilter
from dstackd.core.admin.cells import badge
from dstackd.core.admin.pages import actor_of
from dstackd.core.admin.sections import Section
from dstackd.core.errors import Refused
from dstackd.core.models import Project, ProjectRole
from dstackd.core.text import quoted
from fleets.actions import delete_instances
from fleets.admin.hardware import describe_hardware, hourly
from fleets.admin.host_forms import CordonForm, DrainForm, PriceForm
from fleets.admin.host_map import map_sections
from fleets.admin.host_summary import state_of, trouble_of
from fleets.admin.live import LiveAdmin
from fleets.decisions.tries import describe
from fleets.hosts import remove_hosts
from fleets.maintenance import cordon_hosts, drain_hosts, uncordon_hosts
from fleets.models import BlockClaim, Fleet, FleetKind, Instance, Launch
from fleets.prices import set_hourly_price
from fleets.statuses import InstanceStatus

# Sent with the `project` and the `instance_ids`. A higher app answers with sections on their work.
previewing_drain = Signal()


@admin.register(Instance)
class InstanceAdmin(LiveAdmin[Instance]):
    list_display = (
        "name",
        "project",
        "fleet",
        "state",
        "blocks",
        "hardware",
        "price",
        "problem",
        "created_at",
    )
    list_select_related = ("project", "fleet")
    list_filter = ("status", ("project", ProjectFilter), "unreachable", "health")
    search_fields = ("name", "hostname", "project__name", "fleet__name", "status_message")
    ordering = ("-created_at", "-number", "-id")
    actions = ("cordon", "drain", "uncordon", "set_price", "remove")
    action_roles = dict.fromkeys(("cordon", "drain", "uncordon", "set_price"), ProjectRole.ADMIN)
    fields = (
        *("project", "fleet", "state", "problem", "termination_reason", "health", "blocks", "hardware"),
        *("machine", "price", "hostname", "address", "internal_address", "pinned_keys", "gpu_driver"),
        *("runs_containers", "created_at", "finished_at", "id"),
    )
    id_fields = ("id", "fleet_id")
    table_columns = ("name", "hostname", "state", "blocks", "hardware", "price")
    big_columns = ("fleet__spec", "encrypted_route", "encrypted_last_route", "encrypted_rental")

    def get_queryset(self, request: HttpRequest) -> QuerySet[Instance]:
        claims = BlockClaim.objects.filter(instance=OuterRef("id")).values("instance")
        return (
            super()
            .get_queryset(request)
            .annotate(busy_blocks=Subquery(claims.annotate(n=Count("id")).values("n")))
        )

    def has_ended(self, row: Instance) -> bool:
        return row.status == InstanceStatus.TERMINATED

    def buttons(self, row: Instance) -> Collection[str]:
        if row.termination_reason or row.fleet.kind == FleetKind.GATEWAY:
            return ()
        maintenance = ("drain", "uncordon") if row.cordoned_at else ("cordon", "drain")
        return (*maintenance, "remove") if row.is_cloud else (*maintenance, "set_price", "remove")

    def sections(self, request: HttpRequest, row: Instance) -> list[Section]:
        blocks = [] if self.has_ended(row) else map_sections(Instance.objects.filter(id=row.id))
        launches = [self.table_of(Launch, request, row)] if row.is_cloud else []
        return [*blocks, *launches, *super().sections(request, row)]

    @admin.display(description="status", ordering="status")
    def state(self, instance: Instance) -> str:
        return badge(*state_of(instance))

    def problem(self, instance: Instance) -> str:
        return trouble_of(instance) or "-"

    @admin.display(description="busy blocks")
    def blocks(self, instance: Any) -> str:
        return f"{instance.busy_blocks or 0}/{instance.total_blocks}" if instance.total_blocks else "-"

    def hardware(self, instance: Instance) -> str:
        return describe_hardware(offer.hardware) if (offer := instance.offer) else "-"

    def machine(self, instance: Instance) -> str:
        return (
            describe(instance.offer)
            if instance.is_cloud and instance.offer and instance.total_blocks
            else "-"
        )

    @admin.display(description="price an hour")
    def price(self, instance: Instance) -> str:
        return hourly(instance.hourly_price) if instance.offer_data else "-"

    @admin.display(description="host keys")
    def pinned_keys(self, instance: Instance) -> str:
        return format_html_join("", "<p>{}: <code>{}</code></p>", instance.host_keys.items()) or "-"

    @admin.action(description="Cordon")
    def cordon(self, request: HttpRequest, selected: QuerySet[Instance]) -> HttpResponse | None:
        project, ids = _only_project(selected), [host.id for host in selected]

        def cordon(form: CordonForm) -> str:
            cordon_hosts(project, ids, form.cleaned_data["reason"], actor=actor_of(request))
            return f"Cordoned {_named(list(selected))}."

        return self.ask_for(request, selected, CordonForm, cordon)

    @admin.action(description="Drain")
    def drain(self, request: HttpRequest, selected: QuerySet[Instance]) -> HttpResponse | None:
        project, ids = _only_project(selected), [host.id for host in selected]

        def drain(form: DrainForm) -> str:
            drain_hosts(project, ids, form.cleaned_data["reason"], form.drain(), actor=actor_of(request))
            return f"Draining {_named(list(selected))}."

        def preview() -> list[Section]:
            answers = previewing_drain.send(Instance, project=project, instance_ids=ids)
            return [section for _, sections in answers for section in cast(list[Section], sections)]

        return self.ask_for(request, selected, DrainForm, drain, sections=preview)

    @admin.action(description="Uncordon")
    def uncordon(self, request: HttpRequest, selected: QuerySet[Instance]) -> None:
        uncordon_hosts(_only_project(selected), [host.id for host in selected], actor=actor_of(request))
        self.message_user(request, f"Uncordoned {_named(list(selected))}.")

    @admin.action(description="Set price")
    def set_price(self, request: HttpRequest, selected: QuerySet[Instance]) -> HttpResponse | None:
        fleet = _only_fleet(selected)

        def price(form: PriceForm) -> str:
            return set_price(request, fleet, list(selected), form.cleaned_data["price"])

        return self.ask_for(request, selected, PriceForm, price)

    @admin.action(description="Remove")
    def remove(self, request: HttpRequest, selected: QuerySet[Instance]) -> HttpResponse | None:
        fleet = _only_fleet(selected)
        warning = "A cloud machine is terminated with its disk. Any other host only leaves its fleet."
        if question := self.ask_first(request, selected, warning):
            return question
        self.message_user(request, remove_instances(request, fleet, list(selected)))
        return None


def set_price(request: HttpRequest, fleet: Fleet, hosts: Sequence[Instance], price: float) -> str:
    set_hourly_price(fleet.project, [host.id for host in hosts], price, actor=actor_of(request))
    return f"The price of {_named(hosts)} is now {hourly(price)} an hour."


@transaction.atomic
def remove_instances(request: HttpRequest, fleet: Fleet, instances: Sequence[Instance]) -> str:
    """The actions take numbers. With the fleet locked, no other instance can be given one of these."""
    Fleet.objects.locked().only("id").get(id=fleet.id)
    shown = Instance.objects.filter(id__in=[instance.id for instance in instances], is_shown=True)
    if not (numbers := list(shown.values_list("number", flat=True))):
        raise Refused("Those instances are gone already.")
    remove = remove_hosts if fleet.kind == FleetKind.SSH else delete_instances
    remove(fleet.project, fleet.name, numbers, actor=actor_of(request))
    return f"Removing {_named(instances)}."


def _only_fleet(selected: QuerySet[Instance]) -> Fleet:
    if len(fleets := {instance.fleet for instance in selected}) != 1:
        raise Refused("Select instances of one fleet.")
    return fleets.pop()


def _only_project(selected: QuerySet[Instance]) -> Project:
    if len(projects := {instance.project for instance in selected}) != 1:
        raise Refused("Select instances of one project.")
    return projects.pop()


def _named(instances: Sequence[Instance]) -> str:
    return quoted(it.name for it in instances) if len(instances) <= 5 else f"{len(instances)} instances"
