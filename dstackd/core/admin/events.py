from functools import cached_property
from typing import Any
from uuid import UUID

from django.apps import apps
from django.contrib import admin
from django.db.models import Exists, OuterRef, Q, QuerySet, Subquery
from django.db.models.lookups import IsNull
from django.http import HttpRequest
from django.utils.html import format_html_join
from django.utils.text import smart_split
from unfold.paginator import InfinitePaginator

from dstackd.core.access import visible_targets
from dstackd.core.admin.base import MAX_SEARCH_LENGTH, ProjectFilter, ReadOnlyAdmin, as_id
from dstackd.core.admin.pages import actor_of
from dstackd.core.admin.sections import Section, link
from dstackd.core.models import Event, EventTarget, ProjectRole, Subject, TargetKind
from dstackd.core.text import storable

MAX_SEARCHED = 10_000
MAX_NAMESAKES = 500

_NAMED_KINDS = (TargetKind.RUN, TargetKind.FLEET, TargetKind.INSTANCE, TargetKind.VOLUME, TargetKind.GATEWAY)


def _mentioning(term: str) -> Q:
    """A subquery for each event. Given a join or `Exists`, PostgreSQL reads the targets of all events."""
    word = term.strip("\"'")
    named = Q(name__icontains=word) | Q(project__name__icontains=word)
    target = Subquery(EventTarget.objects.filter(named, event=OuterRef("id")).values("id")[:1])
    return Q(message__icontains=word) | Q(actor__name__icontains=word) | Q(IsNull(target, False))


@admin.register(Event)
class EventAdmin(ReadOnlyAdmin[Event]):
    list_display = table_columns = ("time", "about", "message", "by")
    list_select_related = ("actor",)
    list_filter = ("targets__kind", ("targets__project", ProjectFilter), "recorded_at")
    search_fields = ("message", "actor__name", "targets__name", "targets__project__name")
    search_help_text = f"A whole name or id, or words in the latest {MAX_SEARCHED:,}"
    ordering = ("-recorded_at", "-id")
    fields = (*table_columns, "id")
    paginator = InfinitePaginator  # Counting millions of them would take longer than all the rest.

    def scope(self, request: HttpRequest, role: ProjectRole | None) -> Q:
        conditions = visible_targets(actor_of(request))
        return Q(Exists(EventTarget.objects.filter(*conditions, event=OuterRef("id")))) if conditions else Q()

    def get_queryset(self, request: HttpRequest) -> QuerySet[Event]:
        return super().get_queryset(request).prefetch_related("targets")

    def with_id(self, rows: QuerySet[Event], wanted: UUID) -> QuerySet[Event]:
        """A run's id also finds the events of its jobs, and a fleet's those of its instances."""
        targets = EventTarget.objects.filter(Q(event_id=wanted) | Q(subject_id=wanted) | Q(parent_id=wanted))
        return rows.filter(id__in=targets.values("event_id"))

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Event], search_term: str
    ) -> tuple[QuerySet[Event], bool]:
        """No index finds words, so they are looked for in the events of an id or name, or the latest."""
        words = storable(search_term[:MAX_SEARCH_LENGTH]).strip()
        first, _, rest = words.partition(" ")
        if not first:
            return queryset, False
        if wanted := as_id(first):
            queryset, words = self.with_id(queryset, wanted), rest
        elif ids := self._ids_named(request, first):
            targets = EventTarget.objects.filter(Q(subject_id__in=ids) | Q(parent_id__in=ids))
            queryset, words = queryset.filter(id__in=targets.values("event_id")), rest
        else:
            latest = queryset.order_by("-recorded_at").values_list("recorded_at", flat=True)
            for oldest in latest[MAX_SEARCHED : MAX_SEARCHED + 1]:
                queryset = queryset.filter(recorded_at__gte=oldest)
        return queryset.filter(*map(_mentioning, smart_split(words))), False

    def sections(self, request: HttpRequest, row: Event) -> list[Section]:
        return []

    @admin.display(description="time (UTC)", ordering="recorded_at")
    def time(self, event: Event) -> str:
        return f"{event.recorded_at:%Y-%m-%d %H:%M:%S}"

    def about(self, event: Event) -> str:
        return format_html_join(", ", "{}", ([self._link_to(target)] for target in event.targets.all()))

    def by(self, event: Event) -> str:
        return event.actor.name if event.actor else "server"

    def _ids_named(self, request: HttpRequest, name: str) -> list[UUID]:
        """The newest of each kind. Another project's names must not show, even in what is not found."""
        ids: list[UUID] = []
        for model in (self._models[kind] for kind in _NAMED_KINDS):
            page: Any = self.admin_site.get_model_admin(model)
            rows = model.objects.filter(page.scope(request, ProjectRole.VIEWER), name=name)
            ids += rows.order_by(*page.ordering).values_list("id", flat=True)[:MAX_NAMESAKES]
        return ids

    def _link_to(self, target: EventTarget) -> str:
        model = self._models[target.kind]
        is_open_to_all = self.admin_site.get_model_admin(model).view_role == ProjectRole.VIEWER
        return link(model, target.subject_id, target) if is_open_to_all else str(target)

    @cached_property
    def _models(self) -> dict[str, Any]:
        subjects = (model for model in apps.get_models() if issubclass(model, Subject))
        return {model.KIND: model for model in subjects if not model._meta.proxy}
