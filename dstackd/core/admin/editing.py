"""Django's add and change forms, for rows that only actions may write."""

from typing import Any, ClassVar, cast

from django import forms
from django.http import HttpRequest, HttpResponse

from dstackd.core.admin.base import ReadOnlyAdmin
from dstackd.core.admin.pages import has_role
from dstackd.core.admin.scoping import Row
from dstackd.core.errors import Refused

_REFUSAL = "dstackd.refusal"


class RefusableForm(forms.ModelForm):  # type: ignore[type-arg]  # Generic only in the stubs.
    refusal: ClassVar[str | None] = None

    def clean(self) -> dict[str, Any] | None:
        if self.refusal is not None:
            raise forms.ValidationError(self.refusal)
        return super().clean()


class EditableAdmin(ReadOnlyAdmin[Row]):
    """A subclass calls an action in `save_model`. If that refuses, the form comes back as it was typed."""

    add_fields: ClassVar[tuple[str, ...]]

    form = RefusableForm

    def has_add_permission(self, request: HttpRequest) -> bool:
        """A form that offers projects keeps to those in which the visitor has that role."""
        return has_role(request, self.action_role)

    def has_change_permission(self, request: HttpRequest, obj: Row | None = None) -> bool:
        return self.has_add_permission(request) if obj is None else self.may(request, self.action_role, obj)

    def get_fields(self, request: HttpRequest, obj: Row | None = None) -> Any:
        return self.add_fields if obj is None else self.fields

    def get_readonly_fields(self, request: HttpRequest, obj: Row | None = None) -> Any:
        return () if obj is None else self.readonly_fields

    def get_form(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        form: Any = super().get_form(request, *args, **kwargs)  # A new class for each request.
        form.refusal = request.META.get(_REFUSAL)
        return form

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        context |= {"show_save_and_add_another": False, "show_save_and_continue": False}
        return super().render_change_form(request, context, *args, **kwargs)

    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        try:
            return cast(HttpResponse, super().changeform_view(request, *args, **kwargs))
        except Refused as refusal:
            # Django has rolled everything back. This time the form fails, and is shown with the reason.
            request.META[_REFUSAL] = str(refusal)
            return cast(HttpResponse, super().changeform_view(request, *args, **kwargs))

    def construct_change_message(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Events are the history, so Django's own is not kept: not here, nor in the two below."""
        return []

    def log_addition(self, *args: Any) -> Any:
        pass

    def log_change(self, *args: Any) -> Any:
        pass
