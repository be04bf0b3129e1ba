"""Turns typed functions into DRF views. A route states who may call it; its handler states its body."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.urls import URLPattern, path
from rest_framework import exceptions
from rest_framework.request import Request
from rest_framework.views import APIView

from dstackd.core.access import Access, find_access, require_global_admin
from dstackd.core.api.wire import (
    AlwaysJson,
    Body,
    ClientVersion,
    JsonRenderer,
    client_version,
    parse_body,
    parse_query,
)
from dstackd.core.models import Project, ProjectRole, User

Handler = TypeVar("Handler", bound=Callable[..., object])
Guard = Callable[[Access], None]


@dataclass(frozen=True)
class Call:
    request: Request

    @property
    def user(self) -> User:
        return cast(User, self.request.user)

    @property
    def token(self) -> str:
        return cast(str, self.request.auth)

    @property
    def client_version(self) -> ClientVersion:
        return client_version(self.request)


@dataclass(frozen=True)
class ProjectCall(Call):
    access: Access

    @property
    def project(self) -> Project:
        return self.access.project


def at_least(role: ProjectRole) -> Guard:
    return lambda access: access.require(role)


READERS = at_least(ProjectRole.VIEWER)
MEMBERS = at_least(ProjectRole.USER)


def _respond(result: object) -> HttpResponse:
    """DRF's own response refers to itself, so pages of logs would pile up until the collector came by."""
    return HttpResponse(JsonRenderer().render(result), content_type=JsonRenderer.media_type)


class Routes:
    """A module's routes. Handlers take the call and, if they have one, a parameter named `body`."""

    def __init__(self) -> None:
        self.urls: list[URLPattern] = []

    def server(self, route: str, *, admins_only: bool = False) -> Callable[[Handler], Handler]:
        """A route for any user with a token, or for global admins."""

        def admit(request: Request) -> Call:
            call = Call(request)
            if admins_only:
                require_global_admin(call.user)
            return call

        return lambda handler: self._add(f"api/{route}", admit, handler)

    def project(
        self, route: str, guard: Guard = MEMBERS, *, under: str = "project", method: str = "post"
    ) -> Callable[[Handler], Handler]:
        """A route within a project, for those whom `guard` lets in. A GET has its URL for a body."""

        def admit(request: Request, project_name: str, **_: str) -> ProjectCall:
            access = find_access(cast(User, request.user), project_name)
            if access is None:
                raise exceptions.NotFound(f"Project '{project_name}' does not exist.")
            guard(access)
            return ProjectCall(request, access)

        return lambda handler: self._add(f"api/{under}/<slug:project_name>/{route}", admit, handler, method)

    def _add(self, route: str, admit: Callable[..., Call], handler: Handler, method: str = "post") -> Handler:
        body = inspect.signature(handler).parameters.get("body")

        class View(APIView):
            http_method_names = [method]
            content_negotiation_class = AlwaysJson
            body_model = body.annotation if body else Body

            def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
                response = super().dispatch(request, *args, **kwargs)
                del self.response  # The view is in a cycle: see `_respond`.
                return response

            def get(self, request: Request, project_name: str, **path_parts: Any) -> HttpResponse:
                call = admit(request, project_name)
                return _respond(handler(call, parse_query(request, self.body_model, path_parts)))

            def post(self, request: Request, **path_parts: Any) -> HttpResponse:
                call = admit(request, **path_parts)
                if body:
                    result = handler(call, parse_body(request, self.body_model))
                else:
                    if not request.content_type.lower().startswith("multipart/"):  # Left to the handler.
                        parse_body(request, Body)  # A field that it would ignore is refused.
                    result = handler(call)
                return _respond({} if result is None else result)

        self.urls.append(path(route, View.as_view()))
        return handler
