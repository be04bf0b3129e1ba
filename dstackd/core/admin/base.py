"""What all pages share. The admin writes no row itself: it calls the actions that the API calls."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, Generic, TypeVar, cast
from uuid import UUID

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.utils import display_for_field, label_for_field, lookup_field
from django.core.exceptions import BadRequest, ValidationError
from django.db import transaction
from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse

from dstackd.core.admin.sections import Section, Table, link, list_url, page_url
from dstackd.core.errors import Refused
from dstackd.core.models import Event, Project, User
from dstackd.core.text import quoted, storable

MAX_SEARCH_LENGTH = 200  # Each word adds conditions, and SQLite takes only so many.
MAX_TABLE_ROWS = 50

Row = TypeVar("Row", bound=Model)


def actor_of(request: HttpRequest) -> User:
    return cast(User, request.user)  # The site lets nobody else this far.


class ProjectFilter(admin.RelatedFieldListFilter):
    """Leaves out deleted projects, whose names may have been taken again."""

    def field_choices(self, *_: Any, **__: Any) -> list[Any]:
        return list(Project.objects.existing().order_by("name").values_list("id", "name"))


class ReadOnlyAdmin(admin.ModelAdmin, Generic[Row]):  # type: ignore[type-arg]  # Generic only in the stubs.
    """A list to search and filter, and a page for each row. A `Refused` from an action becomes a message."""

    # A search for an id looks in these. So does the table of these rows on the page of that id.
    id_fields: ClassVar[Sequence[str]] = ("id",)
    table_columns: ClassVar[Sequence[str]] = ()
    big_columns: ClassVar[Sequence[str]] = ()  # Loaded only by a page that reads them.

    change_form_template = "admin/row.html"
    change_list_template = "admin/rows.html"
    list_per_page = 50
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False

    def buttons(self, row: Row) -> Collection[str]:
        """The actions to offer on the row's own page."""
        return cast(Collection[str], self.actions)

    def sections(self, request: HttpRequest, row: Row) -> list[Section]:
        return [self.table_of(Event, request, row)]

    def with_id(self, rows: QuerySet[Row], wanted: UUID) -> QuerySet[Row]:
        return rows.filter(Q(*((field, wanted) for field in self.id_fields), _connector=Q.OR))

    def table_of(self, model: type[Model], request: HttpRequest, row: Row) -> Table:
        """The newest rows of another page that a search for this row's id would find."""
        other = cast(ReadOnlyAdmin[Model], self.admin_site.get_model_admin(model))
        found = list(other.with_id(other.get_queryset(request), row.pk)[: MAX_TABLE_ROWS + 1])
        return Table(
            title=str(model._meta.verbose_name_plural).capitalize(),
            headers=[str(label_for_field(column, model, other)) for column in other.table_columns],
            rows=[other._table_cells(each) for each in found[:MAX_TABLE_ROWS]],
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
        common = self.admin_site.each_context(request) | {"opts": self.opts, "title": title}
        return TemplateResponse(request, template, common | context)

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
        return super().changelist_view(request, {"title": str(self.opts.verbose_name_plural).capitalize()})

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        if (row := context["original"]) is not None:
            context["title"] = str(self.opts.verbose_name).capitalize()
            context["buttons"] = {action: self._label(action) for action in self.buttons(row)}
            context["sections"] = self.sections(request, row)
        return super().render_change_form(request, context, *args, **kwargs)

    def response_action(self, request: HttpRequest, queryset: QuerySet[Row]) -> HttpResponse | None:
        try:
            response = super().response_action(request, queryset)
        except Refused as refusal:
            self.message_user(request, str(refusal), messages.ERROR)
            return None
        except ValidationError:
            raise BadRequest("A selected id is no UUID.") from None
        if "from_row_page" in request.POST and isinstance(response, HttpResponseRedirect):
            return HttpResponseRedirect(page_url(self.model, request.POST.get(ACTION_CHECKBOX_NAME)))
        return response

    def _label(self, action: str) -> str:
        return str(getattr(self, action).short_description)

    def _table_cells(self, row: Row) -> list[object]:
        cells = []
        for column in self.table_columns:
            field, _, value = lookup_field(column, row, self)
            cells.append(value if field is None else display_for_field(value, field, "-"))
        return [link(self.model, row.pk, cells[0]), *cells[1:]]
