"""Pages that keep up with their row."""

from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from dstackd.core.admin.base import ReadOnlyAdmin, Row
from dstackd.core.errors import Refused


class LiveAdmin(ReadOnlyAdmin[Row]):
    """Until its row has ended, a page fetches itself every few seconds, and patches in what differs."""

    change_form_template = "admin/live_row.html"

    def has_ended(self, row: Row) -> bool:
        raise NotImplementedError

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        context["is_live"] = not self.has_ended(context["original"])
        return super().render_change_form(request, context, *args, **kwargs)

    def only_one(self, selected: QuerySet[Row]) -> Row:
        if len(rows := list(selected[:2])) != 1:
            raise Refused(f"Select one {self.opts.verbose_name}.")
        return rows[0]
