from uuid import UUID

from django.apps import apps
from django.contrib import admin
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.http import HttpRequest
from django.utils.html import format_html_join
from unfold.paginator import InfinitePaginator

from dstackd.core.access import visible_projects
from dstackd.core.admin.base import ProjectFilter, ReadOnlyAdmin
from dstackd.core.admin.pages import actor_of
from dstackd.core.admin.sections import Section, link
from dstackd.core.models import Event, EventTarget, ProjectRole, Subject


@admin.register(Event)
class EventAdmin(ReadOnlyAdmin[Event]):
    list_display = table_columns = ("time", "about", "message", "by")
    list_select_related = ("actor",)
    list_filter = ("targets__kind", ("targets__project", ProjectFilter), "recorded_at")
    search_fields = ("message", "actor__name", "targets__name", "targets__project__name")
    ordering = ("-recorded_at", "-id")
    fields = (*table_columns, "id")
    paginator = InfinitePaginator  # Counting millions of them would take longer than all the rest.

    def scope(self, request: HttpRequest, role: ProjectRole | None) -> Q:
        if (user := actor_of(request)).is_global_admin:
            return Q()
        own = Q(project__in=visible_projects(user).values("id")) | Q(subject_id=user.id)
        return Q(Exists(EventTarget.objects.filter(own, event=OuterRef("id"))))

    def get_queryset(self, request: HttpRequest) -> QuerySet[Event]:
        return super().get_queryset(request).prefetch_related("targets")

    def with_id(self, rows: QuerySet[Event], wanted: UUID) -> QuerySet[Event]:
        """A run's id also finds the events of its jobs, and a fleet's those of its instances."""
        targets = EventTarget.objects.filter(Q(event_id=wanted) | Q(subject_id=wanted) | Q(parent_id=wanted))
        return rows.filter(id__in=targets.values("event_id"))

    def sections(self, request: HttpRequest, row: Event) -> list[Section]:
        return []

    @admin.display(description="time (UTC)", ordering="recorded_at")
    def time(self, event: Event) -> str:
        return f"{event.recorded_at:%Y-%m-%d %H:%M:%S}"

    def about(self, event: Event) -> str:
        return format_html_join(", ", "{}", ([self._link_to(target)] for target in event.targets.all()))

    def by(self, event: Event) -> str:
        return event.actor.name if event.actor else "server"

    def _link_to(self, target: EventTarget) -> str:
        for model in filter(self.admin_site.is_registered, apps.get_models()):
            if issubclass(model, Subject) and target.kind == model.KIND:
                return link(model, target.subject_id, target)
        return str(target)
