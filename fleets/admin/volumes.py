from collections.abc import Collection

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.utils.html import format_html_join

from dstackd.core.admin.base import ProjectFilter, ReadOnlyAdmin
from dstackd.core.admin.cells import badge, dollars
from dstackd.core.admin.sections import Section, link, spec_section
from fleets.models import Instance
from fleets.models.volumes import Attachment, Volume
from fleets.volumes.actions import delete_volumes


@admin.register(Volume)
class VolumeAdmin(ReadOnlyAdmin[Volume]):
    list_display = (
        "name",
        "project",
        "backend",
        "zone",
        "state",
        "size_gb",
        "instance",
        "cost",
        "created_at",
    )
    list_select_related = ("project", "account", "attachment__instance")
    list_filter = ("status", ("project", ProjectFilter), "is_external")
    search_fields = ("name", "project__name", "disk_id", "status_message")
    ordering = ("-created_at", "-id")
    actions = ("delete",)
    fields = (
        "project",
        "user",
        "state",
        "status_message",
        "backend",
        "region",
        "zone",
        "disk_id",
        "size_gb",
        "is_external",
        "instance",
        "cost",
        "created_at",
        "idle_since",
        "deleted_at",
        "id",
    )

    def get_queryset(self, request: HttpRequest) -> QuerySet[Volume]:
        return super().get_queryset(request).prefetch_related("mountings__instance")

    def buttons(self, row: Volume) -> Collection[str]:
        return () if row.is_deleting else self.actions

    def sections(self, request: HttpRequest, row: Volume) -> list[Section]:
        return [spec_section(row.spec), *super().sections(request, row)]

    @admin.display(ordering="account__name")
    def backend(self, volume: Volume) -> str:
        return volume.account.name

    @admin.display(description="status", ordering="status")
    def state(self, volume: Volume) -> str:
        return badge(
            "deleted" if volume.deleted_at else "being deleted" if volume.is_deleting else volume.status
        )

    def instance(self, volume: Volume) -> str:
        attachment: Attachment | None = getattr(volume, "attachment", None)
        if attachment is None:
            instances = [mounting.instance for mounting in volume.mountings.all()]
            return format_html_join(", ", "{}", ([link(Instance, it.id, it)] for it in instances)) or "-"
        return link(Instance, attachment.instance_id, f"{attachment.instance} ({attachment.status})")

    def cost(self, volume: Volume) -> str:
        return dollars(volume.cost(timezone.now()))

    @admin.action(description="Delete")
    def delete(self, request: HttpRequest, selected: QuerySet[Volume]) -> HttpResponse | None:
        warning = "Their disks are deleted with all data, except those that were registered."
        return self.delete_by_name(request, selected, delete_volumes, warning)
