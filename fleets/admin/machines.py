from collections import Counter
from collections.abc import Collection
from typing import Any

from django.contrib import admin
from django.db.models import Count, Q, QuerySet
from django.http import HttpRequest, HttpResponse

from backends.matching import MIB_PER_GB
from backends.offers import Offer
from dstackd.core.admin.base import ProjectFilter, ReadOnlyAdmin
from dstackd.core.admin.sections import Section, spec_section
from fleets.actions import delete_fleets
from fleets.decisions.tries import describe
from fleets.models import Fleet, Instance, Launch
from fleets.statuses import FleetStatus, InstanceStatus


@admin.register(Fleet)
class FleetAdmin(ReadOnlyAdmin[Fleet]):
    list_display = ("name", "project", "status", "kind", "instance_count", "created_at")
    list_select_related = ("project",)
    list_filter = ("status", ("project", ProjectFilter), "kind")
    search_fields = ("name", "project__name")
    ordering = ("-created_at", "-id")
    actions = ("delete",)
    fields = ("project", "status", "kind", "is_cluster", "is_autocreated", "created_at", "id")
    big_columns = ("spec",)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Fleet]:
        existing = ~Q(instances__status=InstanceStatus.TERMINATED)
        return super().get_queryset(request).annotate(instance_count=Count("instances", filter=existing))

    def buttons(self, row: Fleet) -> Collection[str]:
        return self.actions if row.status == FleetStatus.ACTIVE else ()

    def sections(self, request: HttpRequest, row: Fleet) -> list[Section]:
        return [
            self.table_of(Instance, request, row),
            spec_section(row.spec),
            *super().sections(request, row),
        ]

    @admin.display(description="instances", ordering="instance_count")
    def instance_count(self, fleet: Any) -> int:
        return int(fleet.instance_count)

    @admin.action(description="Delete")
    def delete(self, request: HttpRequest, selected: QuerySet[Fleet]) -> HttpResponse | None:
        return self.delete_by_name(request, selected, delete_fleets, "Their instances are terminated.")


@admin.register(Instance)
class InstanceAdmin(ReadOnlyAdmin[Instance]):
    list_display = (
        "name",
        "project",
        "fleet",
        "status",
        "blocks",
        "hardware",
        "status_message",
        "created_at",
    )
    list_select_related = ("project", "fleet")
    list_filter = ("status", ("project", ProjectFilter), "unreachable", "health")
    search_fields = ("name", "hostname", "project__name", "fleet__name", "status_message")
    ordering = ("-created_at", "-id")
    fields = (
        "project",
        "fleet",
        "status",
        "status_message",
        "unreachable",
        "termination_reason",
        "health",
        "problems",
        "hostname",
        "address",
        "internal_address",
        "host_keys",
        "blocks",
        "hardware",
        "machine",
        "gpu_driver",
        "runs_containers",
        "created_at",
        "finished_at",
        "id",
    )
    id_fields = ("id", "fleet_id")
    table_columns = ("name", "status", "blocks", "hardware", "status_message")
    big_columns = ("fleet__spec",)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Instance]:
        return super().get_queryset(request).annotate(busy_blocks=Count("claims"))

    @admin.display(description="busy blocks", ordering="busy_blocks")
    def blocks(self, instance: Any) -> str:
        return f"{instance.busy_blocks}/{instance.total_blocks}" if instance.total_blocks else "-"

    def sections(self, request: HttpRequest, row: Instance) -> list[Section]:
        launches = [self.table_of(Launch, request, row)] if row.is_cloud else []
        return [*launches, *super().sections(request, row)]

    def machine(self, instance: Instance) -> str:
        return (
            _priced(instance.offer) if instance.is_cloud and instance.offer and instance.total_blocks else "-"
        )

    def hardware(self, instance: Instance) -> str:
        if (offer := instance.offer) is None:
            return "-"
        hardware = offer.hardware
        gpus = Counter(f"{gpu.name} ({_gigabytes(gpu.memory_mib)})" for gpu in hardware.gpus)
        parts = [
            *(f"{count} x {gpu}" for gpu, count in gpus.items()),
            f"{hardware.cpus} CPU",
            f"{_gigabytes(hardware.memory_mib)} memory",
            f"{_gigabytes(hardware.disk_mib)} disk",
        ]
        return ", ".join(parts)


@admin.register(Launch)
class LaunchAdmin(ReadOnlyAdmin[Launch]):
    list_display = ("offer_tried", "instance", "machine_id", "failure", "created_at", "closed_at")
    list_select_related = ("instance",)
    list_filter = ("failure_kind",)
    search_fields = ("instance__name", "machine_id", "failure")
    ordering = ("-created_at", "-id")
    fields = (*list_display, "account", "unsettled_calls", "shunned_until", "id")
    id_fields = ("id", "instance_id")
    table_columns = ("offer_tried", "machine_id", "failure", "created_at", "closed_at")
    big_columns = ("ticket_data", "encrypted_key")

    @admin.display(description="offer")
    def offer_tried(self, launch: Launch) -> str:
        return _priced(launch.offer)


def _priced(offer: Offer) -> str:
    return f"{describe(offer)}, ${offer.price:g} an hour"


def _gigabytes(mib: int) -> str:
    return f"{mib / MIB_PER_GB:.0f} GB"
