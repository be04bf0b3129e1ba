"""What all pages share. The admin writes no row itself: it calls the actions that the API calls."""

from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, Generic, TypeVar, cast
from uuid import UUID

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.utils import display_for_field, label_for_field, lookup_field
from django.core.exceptions import BadRequest, PermissionDenied, ValidationError
from django.db import transaction
from django.db.models import Model, Q, QuerySet
from django.forms import BaseForm
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from unfold.admin import ModelAdmin

from dstackd.core.access import projects_of
from dstackd.core.admin.cells import badge, moment
from dstackd.core.admin.pages import actor_of, has_role, render
from dstackd.core.admin.sections import Facts, Section, Table, link, list_url, page_url
from dstackd.core.errors import Forbidden, Refused
from dstackd.core.models import Event, ProjectRole
from dstackd.core.text import quoted, storable

__all__ = ["ProjectFilter", "ReadOnlyAdmin", "Row", "actor_of"]

MAX_SEARCH_LENGTH = 200  # Each word adds conditions, and SQLite takes only so many.
MAX_TABLE_ROWS = 50

Row = TypeVar("Row", bound=Model)
Form = TypeVar("Form", bound=BaseForm)


class ProjectFilter(admin.RelatedFieldListFilter):
    """Only the visitor's projects, and no deleted ones, whose names may have been taken again."""

    def field_choices(self, field: Any, request: HttpRequest, model_admin: Any) -> list[Any]:
        projects = projects_of(actor_of(request), model_admin.view_role or ProjectRole.VIEWER)
        return list(projects.order_by("name").values_list("id", "name"))


class ReadOnlyAdmin(ModelAdmin, Generic[Row]):  # type: ignore[misc]  # The theme has no types.
    """A list to search and filter, and a page for each row. A `Refused` from an action becomes a message.

    A role is that in the row's project. None stands for a global admin.
    """

    project_field: ClassVar[str] = "project_id"  # From a row to its project's id, such as `run__project_id`.
    view_role: ClassVar[ProjectRole | None] = ProjectRole.VIEWER
    action_role: ClassVar[ProjectRole | None] = ProjectRole.USER
    action_roles: ClassVar[Mapping[str, ProjectRole | None]] = {}  # For the actions that take another.

    # A search for an id looks in these. So does the table of these rows on the page of that id.
    id_fields: ClassVar[Sequence[str]] = ("id",)
    table_columns: ClassVar[Sequence[str]] = ()
    big_columns: ClassVar[Sequence[str]] = ()  # Loaded only by a page that reads them.

    change_form_template = "admin/row.html"
    list_per_page = 50
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False

    def scope(self, request: HttpRequest, role: ProjectRole | None) -> Q:
        """The rows for which the visitor has that role."""
        if actor_of(request).is_global_admin:
            return Q()
        if role is None:
            return Q(pk__in=[])
        return Q((f"{self.project_field}__in", projects_of(actor_of(request), role).values("id")))

    def may(self, request: HttpRequest, role: ProjectRole | None, row: Row) -> bool:
        scope = self.scope(request, role)
        return not scope or bool(self.model._base_manager.filter(scope, pk=row.pk).exists())

    def buttons(self, row: Row) -> Collection[str]:
        """The actions to offer on the row's own page."""
        return cast(Collection[str], self.actions)

    def offered(self, request: HttpRequest, row: Row) -> list[str]:
        """Those of them that the visitor may use."""
        return [action for action in self.buttons(row) if self.may(request, self._role_for(action), row)]

    def sections(self, request: HttpRequest, row: Row) -> list[Section]:
        return [self.table_of(Event, request, row)]

    def facts(self, request: HttpRequest, row: Row) -> list[Section]:
        """What stands above the sections, unless a form does."""
        return [Facts({self._header(name): self._cell(request, row, name) for name in self.fields})]

    def with_id(self, rows: QuerySet[Row], wanted: UUID) -> QuerySet[Row]:
        if not self.id_fields:
            return rows.none()
        return rows.filter(Q(*((field, wanted) for field in self.id_fields), _connector=Q.OR))

    def table_of(self, model: type[Model], request: HttpRequest, row: Row) -> Table:
        """The newest rows of another page that a search for this row's id would find."""
        other = cast(ReadOnlyAdmin[Model], self.admin_site.get_model_admin(model))
        found = list(other.with_id(other.get_queryset(request), row.pk)[: MAX_TABLE_ROWS + 1])
        return Table(
            title=str(model._meta.verbose_name_plural).capitalize(),
            headers=[other._header(column) for column in other.table_columns],
            rows=[other._table_cells(request, each) for each in found[:MAX_TABLE_ROWS]],
            rest_url=f"{list_url(model)}?q={row.pk}" if len(found) > MAX_TABLE_ROWS else None,
        )

    def ask_first(self, request: HttpRequest, rows: QuerySet[Row], warning: str) -> HttpResponse | None:
        """Return a page that asks, unless this request is its answer."""
        if "confirmed" in request.POST:
            return None
        action = request.POST["action"]
        label = self._label(action)
        return self.render(
            request, "admin/confirm.html", f"{label}?", action=action, label=label, rows=rows, warning=warning
        )

    def ask_for(
        self, request: HttpRequest, rows: QuerySet[Row], form_class: type[Form], act: Callable[[Form], str]
    ) -> HttpResponse | None:
        """Return an action's form until `act` has taken it, and said what it did."""
        form = form_class(request.POST if "save" in request.POST else None)
        if form.is_valid():
            try:
                self.message_user(request, act(form))
                return None
            except Refused as refusal:
                form.add_error(None, str(refusal))
        action = request.POST["action"]
        label = self._label(action)
        title = f"{label}: {', '.join(map(str, rows[:MAX_TABLE_ROWS]))}"
        return self.render(
            request, "admin/form.html", title, action=action, label=label, rows=rows, form=form
        )

    def add_by(self, request: HttpRequest, form: Form, add: Callable[[Form], Row]) -> HttpResponse:
        """In place of Django's form for a new row, which is tied to the model and saves in a transaction."""
        if not self.has_add_permission(request):
            raise PermissionDenied
        if form.is_valid():
            try:
                row = add(form)
            except Refused as refusal:
                form.add_error(None, str(refusal))
            else:
                self.message_user(request, f"Added '{row}'.")
                return HttpResponseRedirect(page_url(self.model, row.pk))
        return self.render(
            request, "admin/form.html", f"Add {self.opts.verbose_name}", label="Add", form=form
        )

    def delete_by_name(
        self, request: HttpRequest, selected: Any, delete: Callable[..., None], warning: str
    ) -> HttpResponse | None:
        """Ask first, then call an action that takes a project and names."""
        if question := self.ask_first(request, selected, warning):
            return question
        with transaction.atomic():
            # Locked, these rows cannot end and leave their names to others.
            rows = list(selected.model.objects.existing().filter(id__in=selected.values("id")).locked())
            for row in rows:
                delete(row.project, [row.name], actor=actor_of(request))
        if rows:
            self.message_user(request, f"Deleting {quoted(row.name for row in rows)}.")
        else:
            gone = f"Those {self.opts.verbose_name_plural} are deleted already."
            self.message_user(request, gone, messages.WARNING)
        return None

    def render(self, request: HttpRequest, template: str, title: str, **context: object) -> HttpResponse:
        return render(request, template, title, opts=self.opts, **context)

    @admin.display(description="status", ordering="status")
    def status_badge(self, row: Any) -> str:
        return badge(row.status)

    def has_view_permission(self, request: HttpRequest, obj: Row | None = None) -> bool:
        return _may_ever(request, self.view_role)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Row | None = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Row | None = None) -> bool:
        return False

    def get_queryset(self, request: HttpRequest) -> QuerySet[Row]:
        rows: QuerySet[Row] = super().get_queryset(request)
        rows = rows.filter(self.scope(request, self.view_role)).defer(*self.big_columns)
        related = self.list_select_related
        return rows if isinstance(related, bool) else rows.select_related(*related)

    def get_urls(self) -> list[Any]:
        """Events are the history, and deleting is an action."""
        return [url for url in super().get_urls() if not (url.name or "").endswith(("_history", "_delete"))]

    def get_actions(self, request: HttpRequest) -> dict[str, Any]:
        return {
            name: (self._guarded(action, self._role_for(name)), name, label)
            for name, (action, _, label) in super().get_actions(request).items()
            if _may_ever(request, self._role_for(name))
        }

    def get_readonly_fields(self, request: HttpRequest, obj: Row | None = None) -> Any:
        return self.fields

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Row], search_term: str
    ) -> tuple[QuerySet[Row], bool]:
        try:
            wanted = UUID(search_term.strip())
        except ValueError:
            return super().get_search_results(request, queryset, storable(search_term[:MAX_SEARCH_LENGTH]))
        return self.with_id(queryset, wanted), False

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        """Django lets a URL filter on any column, which would give away hidden ones letter by letter."""
        fields = [entry[0] if isinstance(entry, tuple) else entry for entry in self.list_filter]
        is_offered = lookup.startswith(tuple(f"{field}__" for field in fields))
        return is_offered and "\0" not in value and super().lookup_allowed(lookup, value, request)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        title = str(self.opts.verbose_name_plural).capitalize()
        return cast(HttpResponse, super().changelist_view(request, {"title": title, **(extra_context or {})}))

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        if (row := context["original"]) is not None:
            context["title"] = str(self.opts.verbose_name).capitalize()
            context["buttons"] = {action: self._label(action) for action in self.offered(request, row)}
            facts = [] if self.has_change_permission(request, row) else self.facts(request, row)
            context["sections"] = [*facts, *self.sections(request, row)]
        return super().render_change_form(request, context, *args, **kwargs)

    def response_action(self, request: HttpRequest, queryset: QuerySet[Row]) -> HttpResponse | None:
        try:
            response = super().response_action(request, queryset)
        except Refused as refusal:
            self.message_user(request, str(refusal), messages.ERROR)
            return None
        except ValidationError:
            raise BadRequest("A selected id is no UUID.") from None
        is_back_at_list = (
            isinstance(response, HttpResponseRedirect) and response.url == request.get_full_path()
        )
        if "from_row_page" in request.POST and is_back_at_list:
            row = queryset.filter(pk=request.POST.get(ACTION_CHECKBOX_NAME)).values_list("pk").first()
            return HttpResponseRedirect(page_url(self.model, row[0])) if row else response
        return response

    def _role_for(self, action: str) -> ProjectRole | None:
        return self.action_roles.get(action, self.action_role)

    def _guarded(self, action: Callable[..., Any], role: ProjectRole | None) -> Callable[..., Any]:
        def act(page: "ReadOnlyAdmin[Row]", request: HttpRequest, selected: QuerySet[Row]) -> Any:
            scope = self.scope(request, role)
            if scope and (others := list(selected.exclude(scope)[:5])):
                raise Forbidden(f"This takes the role '{role}' in the project of {quoted(map(str, others))}.")
            return action(page, request, selected.filter(scope))

        return act

    def _label(self, action: str) -> str:
        return str(getattr(self, action).short_description)

    def _header(self, column: str) -> str:
        return str(label_for_field(column, self.model, cast(Any, self)))

    def _table_cells(self, request: HttpRequest, row: Row) -> list[object]:
        first, *others = (self._cell(request, row, column) for column in self.table_columns)
        return [link(self.model, row.pk, first), *others]

    def _cell(self, request: HttpRequest, row: Row, column: str) -> object:
        field, _, value = lookup_field(column, row, cast(Any, self))
        if isinstance(value, Model) and self.admin_site.is_registered(type(value)):
            may_open = self.admin_site.get_model_admin(type(value)).has_view_permission(request)
            return link(type(value), value.pk, value) if may_open else value
        if isinstance(value, datetime):
            return moment(value)
        if isinstance(value, bool):
            return "yes" if value else "no"
        return value if field is None else display_for_field(value, field, "-")


def _may_ever(request: HttpRequest, role: ProjectRole | None) -> bool:
    """Which rows it goes for is the scope's business. Whoever has no project yet gets empty lists."""
    return role == ProjectRole.VIEWER or has_role(request, role)
