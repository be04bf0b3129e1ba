"""What all pages share. The admin writes no row itself: it calls the actions that the API calls."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any, ClassVar, cast
from uuid import UUID

from django.contrib import admin
from django.contrib.admin.utils import display_for_field, label_for_field, lookup_field
from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest, HttpResponse

from dstackd.core.access import projects_of
from dstackd.core.admin.cells import badge, moment
from dstackd.core.admin.dialogs import DialogAdmin
from dstackd.core.admin.pages import actor_of
from dstackd.core.admin.scoping import Row
from dstackd.core.admin.sections import Facts, Section, Table, link, list_url
from dstackd.core.models import Event, ProjectRole
from dstackd.core.text import storable

MAX_SEARCH_LENGTH = 200  # Each word adds conditions, and SQLite takes only so many.
MAX_TABLE_ROWS = 50

# All that the filters' links use.
_FILTER_TESTS = ("", "__exact", "__id__exact", "__isnull", "__gte", "__lt")


def as_id(text: str) -> UUID | None:
    try:
        return UUID(text.strip())
    except ValueError:
        return None


class ProjectFilter(admin.RelatedFieldListFilter):
    """Only the visitor's projects, and no deleted ones, whose names may have been taken again."""

    def field_choices(self, field: Any, request: HttpRequest, model_admin: Any) -> list[Any]:
        projects = projects_of(actor_of(request), model_admin.view_role or ProjectRole.VIEWER)
        return list(projects.order_by("name").values_list("id", "name"))


class ReadOnlyAdmin(DialogAdmin[Row]):
    """A list to search and filter, and a page for each row."""

    # A search for an id looks in these. So does the table of these rows on the page of that id.
    id_fields: ClassVar[Sequence[str]] = ("id",)
    table_columns: ClassVar[Sequence[str]] = ()
    big_columns: ClassVar[Sequence[str]] = ()  # Loaded only by a page that reads them.

    change_form_template = "admin/row.html"
    list_per_page = 50
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False

    def buttons(self, row: Row) -> Collection[str]:
        """The actions to offer on the row's own page."""
        return cast(Collection[str], self.actions)

    def offered(self, request: HttpRequest, row: Row) -> list[str]:
        """Those of them that the visitor may use."""
        return [action for action in self.buttons(row) if self.may(request, self.role_for(action), row)]

    def sections(self, request: HttpRequest, row: Row) -> list[Section]:
        return [self.table_of(Event, request, row)]

    def facts(self, request: HttpRequest, row: Row) -> list[Section]:
        """What stands above the sections, unless a form does."""
        return [Facts(self.cells_by_header(request, row, self.fields))]

    def cells_by_header(self, request: HttpRequest, row: Row, columns: Sequence[str]) -> dict[str, object]:
        return {self._header(column): self._cell(request, row, column) for column in columns}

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

    @admin.display(description="status", ordering="status")
    def status_badge(self, row: Any) -> str:
        return badge(row.status)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Row | None = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Row | None = None) -> bool:
        return False

    def get_queryset(self, request: HttpRequest) -> QuerySet[Row]:
        rows = super().get_queryset(request).defer(*self.big_columns)
        related = self.list_select_related
        return rows if isinstance(related, bool) else rows.select_related(*related)

    def get_urls(self) -> list[Any]:
        """Events are the history, and deleting is an action."""
        return [url for url in super().get_urls() if not (url.name or "").endswith(("_history", "_delete"))]

    def get_readonly_fields(self, request: HttpRequest, obj: Row | None = None) -> Any:
        return self.fields

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Row], search_term: str
    ) -> tuple[QuerySet[Row], bool]:
        if wanted := as_id(search_term):
            return self.with_id(queryset, wanted), False
        words = storable(search_term[:MAX_SEARCH_LENGTH])
        return cast(tuple[QuerySet[Row], bool], super().get_search_results(request, queryset, words))

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        """Django lets a URL filter on any column, which would give away hidden ones letter by letter."""
        fields = [entry[0] if isinstance(entry, tuple) else entry for entry in self.list_filter]
        is_offered = lookup in [field + test for field in fields for test in _FILTER_TESTS]
        return is_offered and "\0" not in value and super().lookup_allowed(lookup, value, request)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        title = str(self.opts.verbose_name_plural).capitalize()
        return super().changelist_view(request, {"title": title, **(extra_context or {})})

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        if (row := context["original"]) is not None:
            context["title"] = str(self.opts.verbose_name).capitalize()
            context["buttons"] = {action: self.label_of(action) for action in self.offered(request, row)}
            facts = [] if self.has_change_permission(request, row) else self.facts(request, row)
            context["sections"] = [*facts, *self.sections(request, row)]
        return cast(HttpResponse, super().render_change_form(request, context, *args, **kwargs))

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
