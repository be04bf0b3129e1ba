from django.contrib import admin
from django.http import HttpRequest

from dstackd.core.admin.base import ReadOnlyAdmin
from dstackd.core.admin.cells import badge
from dstackd.core.admin.sections import Section
from fleets.decisions.tries import describe
from fleets.models import Launch


@admin.register(Launch)
class LaunchAdmin(ReadOnlyAdmin[Launch]):
    project_field = "instance__project_id"
    list_display = ("offer_tried", "instance", "outcome", "machine_id", "failure", "created_at", "closed_at")
    list_select_related = ("instance",)
    list_filter = ("failure_kind",)
    search_fields = ("instance__name", "machine_id", "failure")
    ordering = ("-created_at", "-id")
    fields = (*list_display, "account", "unsettled_calls", "shunned_until", "id")
    id_fields = ("id", "instance_id")
    table_columns = ("offer_tried", "outcome", "machine_id", "failure", "created_at", "closed_at")
    big_columns = ("ticket_data", "encrypted_key", "encrypted_secrets")

    def sections(self, request: HttpRequest, row: Launch) -> list[Section]:
        return []  # Its events are its instance's.

    @admin.display(description="offer")
    def offer_tried(self, launch: Launch) -> str:
        return f"{describe(launch.offer)}, ${launch.offer.price:g} an hour"

    def outcome(self, launch: Launch) -> str:
        if launch.failure:
            return badge("failed")
        if launch.closed_at:
            return badge("closed")
        return badge("launched", "good") if launch.machine_id else badge("pending")
