from collections.abc import Collection, Sequence
from datetime import datetime
from functools import reduce
from operator import or_
from typing import Any

from django.contrib import admin, messages
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.utils.html import format_html_join

from backends.protocol import ResourceKind
from dstackd.core.access import projects_of
from dstackd.core.admin.base import ProjectFilter, ReadOnlyAdmin
from dstackd.core.admin.pages import actor_of
from dstackd.core.admin.sections import Section, link
from dstackd.core.models import Event, ProjectRole
from fleets.audit.actions import keep_orphans, remove_orphans, start_audits
from fleets.models.audit import Audit, AuditedAccount, Orphan
from fleets.models.volumes import Volume


@admin.register(AuditedAccount)
class AuditAdmin(ReadOnlyAdmin[AuditedAccount]):
    view_role = action_role = ProjectRole.ADMIN
    list_display = ("name", "project", "provider_id", "whole_at", "error", "missing_volume_count")
    list_select_related = ("project", "audit")
    list_filter = (("project", ProjectFilter),)
    search_fields = ("name", "project__name", "provider_id", "audit__error")
    ordering = ("project__name", "name")
    actions = ("audit_now",)
    fields = ("project", "provider_id", "tried_at", "whole_at", "error", "missing_volumes", "id")
    big_columns = ("encrypted_config",)

    def get_queryset(self, request: HttpRequest) -> QuerySet[AuditedAccount]:
        return super().get_queryset(request).filter(deleted_at=None)

    def sections(self, request: HttpRequest, row: AuditedAccount) -> list[Section]:
        return [self.table_of(Orphan, request, row), *super().sections(request, row)]

    @admin.display(description="last tried", ordering="audit__tried_at")
    def tried_at(self, account: AuditedAccount) -> str:
        return _moment(Audit.of(account).tried_at)

    @admin.display(description="last whole", ordering="audit__whole_at")
    def whole_at(self, account: AuditedAccount) -> str:
        return _moment(Audit.of(account).whole_at)

    def error(self, account: AuditedAccount) -> str:
        return Audit.of(account).error or "-"

    @admin.display(description="missing volumes")
    def missing_volume_count(self, account: AuditedAccount) -> int:
        return len(Audit.of(account).missing_volume_ids)

    def missing_volumes(self, account: AuditedAccount) -> str:
        volumes = Volume.objects.filter(id__in=Audit.of(account).missing_volume_ids).order_by("name")
        return format_html_join(", ", "{}", ([link(Volume, it.id, it.name)] for it in volumes)) or "-"

    @admin.action(description="Audit now")
    def audit_now(self, request: HttpRequest, selected: QuerySet[AuditedAccount]) -> None:
        start_audits(selected)
        self.message_user(request, "The audit has been asked for. Reload the page for its result.")


@admin.register(Orphan)
class OrphanAdmin(ReadOnlyAdmin[Orphan]):
    view_role = action_role = ProjectRole.ADMIN
    table_columns = ("resource_id", "kind", "region", "state", "hourly_cost", "cost_so_far", "removed_after")
    list_display = (*table_columns, "backend", "origin", "instance_type", "error")
    list_select_related = ("account__project",)
    list_filter = ("kind", "status", "outcome", "backend")
    search_fields = ("resource_id", "region", "provider_id", "instance_type", "account__project__name")
    ordering = ("outcome", "-created_at", "-id")  # The open ones have none, and come first.
    actions = ("keep", "remove_now")
    fields = (
        *("origin", "backend", "provider_id", "instance_type", "is_stopped", "state", "error"),
        *("hourly_cost", "cost_so_far", "created_at", "seen_at", "removed_after", "closed_at", "token", "id"),
    )
    id_fields = ("id", "account_id", "token")
    big_columns = ("account__encrypted_config",)
    list_before_template = "admin/orphan_totals.html"

    def scope(self, request: HttpRequest, role: ProjectRole | None) -> Q:
        if (user := actor_of(request)).is_global_admin:
            return Q()
        own = projects_of(user, ProjectRole.ADMIN).values_list("id", flat=True)
        return reduce(or_, (Q(id__in=Orphan.objects.shown_to(it).values("id")) for it in own), Q(id=None))

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        totals = Orphan.objects.filter(self.scope(request, self.view_role)).totals(timezone.now())
        return super().changelist_view(request, {"totals": totals})

    def buttons(self, row: Orphan) -> Collection[str]:
        return () if row.closed_at or row.kind == ResourceKind.VOLUME or row.is_leaving else self.actions

    def sections(self, request: HttpRequest, row: Orphan) -> list[Section]:
        return [self.table_of(Event, request, row.account)]  # type: ignore[arg-type]  # Its backend's.

    def origin(self, orphan: Orphan) -> str:
        return orphan.account.project.name if orphan.is_traced else "unknown"

    @admin.display(ordering="price")
    def hourly_cost(self, orphan: Orphan) -> str:
        return "unknown" if orphan.price is None else f"${orphan.price:.4f}"

    def cost_so_far(self, orphan: Orphan) -> str:
        return f"${orphan.cost_at(timezone.now()):.2f}"

    def removed_after(self, orphan: Orphan) -> str:
        return "-" if orphan.closed_at else _moment(orphan.remove_at)

    @admin.action(description="Keep")
    def keep(self, request: HttpRequest, selected: QuerySet[Orphan]) -> None:
        self._tell(request, "Keeping", keep_orphans([it.id for it in selected], actor=actor_of(request)))

    @admin.action(description="Remove now")
    def remove_now(self, request: HttpRequest, selected: QuerySet[Orphan]) -> HttpResponse | None:
        warning = "A machine is terminated with its boot disk and its addresses, whatever runs on it."
        if question := self.ask_first(request, selected, warning):
            return question
        self._tell(request, "Removing", remove_orphans([it.id for it in selected], actor=actor_of(request)))
        return None

    def _tell(self, request: HttpRequest, doing: str, orphans: Sequence[Orphan]) -> None:
        if orphans:
            self.message_user(request, f"{doing} {', '.join(map(str, orphans))}.")
        else:
            self.message_user(request, "Those are orphans no longer.", messages.WARNING)


def _moment(at: datetime | None) -> str:
    return "never" if at is None else f"{at:%Y-%m-%d %H:%M} UTC"
