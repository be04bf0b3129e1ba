"""How an action asks its questions, and tells of a refusal."""

from collections.abc import Callable
from typing import Any, TypeVar

from django.contrib import messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.core.exceptions import BadRequest, PermissionDenied, ValidationError
from django.db import transaction
from django.db.models import QuerySet
from django.forms import BaseForm
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from dstackd.core.admin.pages import actor_of, render
from dstackd.core.admin.scoping import Row, ScopedAdmin
from dstackd.core.admin.sections import Section, page_url
from dstackd.core.errors import Refused
from dstackd.core.text import quoted

MAX_NAMED_ROWS = 20

Form = TypeVar("Form", bound=BaseForm)


class DialogAdmin(ScopedAdmin[Row]):
    def only_one(self, selected: QuerySet[Row]) -> Row:
        if len(rows := list(selected[:2])) != 1:
            raise Refused(f"Select one {self.opts.verbose_name}.")
        return rows[0]

    def ask_first(self, request: HttpRequest, rows: QuerySet[Row], warning: str) -> HttpResponse | None:
        """Return a page that asks, unless this request is its answer."""
        if "confirmed" in request.POST:
            return None
        action = request.POST["action"]
        label = self.label_of(action)
        return self.render(
            request, "admin/confirm.html", f"{label}?", action=action, label=label, rows=rows, warning=warning
        )

    def ask_for(
        self,
        request: HttpRequest,
        rows: QuerySet[Row],
        form_class: Callable[[Any], Form],
        act: Callable[[Form], str],
        *,
        sections: Callable[[], list[Section]] = list,
    ) -> HttpResponse | None:
        """Return an action's form until `act` has taken it, and said what it did. `sections` go below it."""
        form = form_class(request.POST if "save" in request.POST else None)
        if form.is_valid():
            try:
                self.message_user(request, act(form))
                return None
            except Refused as refusal:
                form.add_error(None, str(refusal))
        action = request.POST["action"]
        label = self.label_of(action)
        title = f"{label}: {', '.join(map(str, rows[:MAX_NAMED_ROWS]))}"
        return self.render(
            request,
            "admin/form.html",
            title,
            action=action,
            label=label,
            rows=rows,
            form=form,
            sections=sections(),
        )

    def add_by(
        self, request: HttpRequest, form: Form, add: Callable[[Form], Row | HttpResponse]
    ) -> HttpResponse:
        """In place of Django's form for a new row, which is tied to the model and saves in a transaction.

        `add` returns the row, or a page that shows what cannot be shown later.
        """
        if not self.has_add_permission(request):
            raise PermissionDenied
        if form.is_valid():
            try:
                added = add(form)
            except Refused as refusal:
                form.add_error(None, str(refusal))
            else:
                if isinstance(added, HttpResponse):
                    return added
                self.message_user(request, f"Added '{added}'.")
                return HttpResponseRedirect(page_url(self.model, added.pk))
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

    def response_action(self, request: HttpRequest, queryset: QuerySet[Row]) -> HttpResponse | None:
        try:
            for selected_id in request.POST.getlist(ACTION_CHECKBOX_NAME):
                self.opts.pk.to_python(selected_id)
        except ValidationError:
            raise BadRequest("A selected id is not valid.") from None
        try:
            response: HttpResponse | None = super().response_action(request, queryset)
        except Refused as refusal:
            self.message_user(request, str(refusal), messages.ERROR)
            return None
        is_back_at_list = (
            isinstance(response, HttpResponseRedirect) and response.url == request.get_full_path()
        )
        if "from_row_page" in request.POST and is_back_at_list:
            row = queryset.filter(pk=request.POST.get(ACTION_CHECKBOX_NAME)).values_list("pk").first()
            return HttpResponseRedirect(page_url(self.model, row[0])) if row else response
        return response

    def label_of(self, action: str) -> str:
        return str(getattr(self, action).short_description)
