"""Lists that stay quick with 100,000 rows."""

from typing import Any, ClassVar

from django.core.paginator import Page, Paginator
from django.db.models import Q, QuerySet
from django.http import HttpRequest

from dstackd.core.admin.base import MAX_SEARCH_LENGTH, as_id
from dstackd.core.admin.scoping import Row
from dstackd.core.models import Project, User
from dstackd.core.text import storable
from fleets.admin.live import LiveAdmin

_MAX_WORDS = 5
_FEW_ROWS = 1000


class IdsFirstPaginator(Paginator):  # type: ignore[type-arg]  # Generic only in the stubs.
    """Sorts and skips bare ids, and joins other tables only to the rows of the page."""

    def page(self, number: int | str) -> "Page[Any]":
        page: Any = super().page(number)
        rows: Any = self.object_list
        page.object_list = rows.filter(pk__in=list(page.object_list.values_list("pk", flat=True)))
        return page  # type: ignore[no-any-return]


class LongListAdmin(LiveAdmin[Row]):
    """A search reads the long table alone: projects and users are looked up first."""

    user_field: ClassVar[str]

    change_form_template = "admin/runs/row.html"
    list_per_page = 30  # The theme takes longer to draw the rows than the database to find them.
    paginator = IdsFirstPaginator
    ordering = ("-submitted_at", "-id")
    sortable_by = ("name", "submitted_at")
    search_fields = ("name",)  # Without one, there would be no box to search with.

    def mentioning(self, word: str) -> Q:
        return Q(name__contains=word.lower())  # Names are in lower case, and folding each would be slow.

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Row], search_term: str
    ) -> tuple[QuerySet[Row], bool]:
        if wanted := as_id(search_term):
            return self.with_id(queryset, wanted), False
        words = storable(search_term[:MAX_SEARCH_LENGTH]).split()[:_MAX_WORDS]
        matches = queryset
        for word in words:
            found = self.mentioning(word)
            for field, model in (("project_id", Project), (self.user_field, User)):
                if ids := list(model.objects.filter(name__icontains=word).values_list("id", flat=True)):
                    found |= Q((f"{field}__in", ids))
            matches = matches.filter(found)
        return (_scanned_once(queryset, matches) if words else queryset), False


def _scanned_once(rows: QuerySet[Row], matches: QuerySet[Row]) -> QuerySet[Row]:
    """A rare word takes a scan of the whole table, which the count and the page would each repeat."""
    ids = list(matches.order_by().values_list("pk", flat=True)[: _FEW_ROWS + 1])
    return rows.filter(pk__in=ids) if len(ids) <= _FEW_ROWS else matches
