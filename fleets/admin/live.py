"""Pages that keep up with their row."""

from typing import Any

from django.http import HttpRequest, HttpResponse

from dstackd.core.admin.base import ReadOnlyAdmin
from dstackd.core.admin.scoping import Row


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
