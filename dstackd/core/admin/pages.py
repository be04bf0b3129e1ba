"""Pages that belong to no model, and what every page knows of its visitor."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast
from uuid import UUID

from django import forms
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase, QueryDict
from django.template.response import TemplateResponse

from dstackd.core.access import Access, projects_of
from dstackd.core.admin_site import ConsoleSite
from dstackd.core.errors import Forbidden, NotFound
from dstackd.core.models import Member, Project, ProjectRole, User

View = TypeVar("View", bound=Callable[..., HttpResponseBase])

_STANDINGS = "dstackd.standings"

site = cast(ConsoleSite, admin.site)


def actor_of(request: HttpRequest) -> User:
    return cast(User, request.user)  # The site lets nobody else this far.


def has_role(request: HttpRequest, role: ProjectRole | None, project_id: UUID | None = None) -> bool:
    """In that project, or else in any. The role None is a global admin's. One query serves a request."""
    user = actor_of(request)
    if user.is_global_admin or role is None:
        return user.is_global_admin
    if _STANDINGS not in request.META:
        members = Member.objects.filter(user=user, project__deleted_at=None).select_related("project")
        request.META[_STANDINGS] = [Access(user, it.project, ProjectRole(it.role)) for it in members]
    return any(it.has(role) and project_id in (None, it.project.id) for it in request.META[_STANDINGS])


def access_to(request: HttpRequest, project: Project) -> Access:
    role = project.members.filter(user=actor_of(request)).values_list("role", flat=True).first()
    return Access(actor_of(request), project, ProjectRole(role) if role else None)


def posted(request: HttpRequest) -> QueryDict | None:
    return request.POST.copy() if request.method == "POST" else None


class ProjectForm(forms.Form):
    """Offers the projects in which the visitor has `role`, and is bound if the request is a POST."""

    project = forms.ModelChoiceField(Project.objects.none(), empty_label=None)

    def __init__(self, request: HttpRequest, role: ProjectRole, **options: Any) -> None:
        super().__init__(**{"data": posted(request), **options})
        cast(Any, self.fields["project"]).queryset = projects_of(actor_of(request), role).order_by("name")


def signed_in(view: View) -> View:
    """Sends strangers to sign in, checks the CSRF token, and gives `Forbidden` and `NotFound` pages."""

    @wraps(view)
    def answer(request: HttpRequest, *args: object, **kwargs: object) -> HttpResponseBase:
        try:
            return view(request, *args, **kwargs)
        except Forbidden as refusal:
            raise PermissionDenied(str(refusal)) from None
        except NotFound as refusal:
            raise Http404(str(refusal)) from None

    return cast(View, site.admin_view(answer))


def page(route: str, name: str, *, public: bool = False) -> Callable[[View], View]:
    """Serve a view at /admin/`route`, as `admin:name`, in place of any page of Django's with that name.

    Any user who has signed in gets to it, so the view keeps to the projects in which they have a role.
    """

    def register(view: View) -> View:
        site.add_page(route, view if public else signed_in(view), name)
        return view

    return register


def render(request: HttpRequest, template: str, title: str, **context: object) -> HttpResponse:
    """`admin/page.html` shows `sections`, and `admin/form.html` a `form`. Other templates extend them."""
    return TemplateResponse(request, template, site.each_context(request) | {"title": title} | context)
