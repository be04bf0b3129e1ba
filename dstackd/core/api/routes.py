"""Turns typed functions into DRF views. A route states who may call it; its handler states its body."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar, cast

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.urls import URLPattern, path
from pydantic import BaseModel
from pydantic_core import to_json
from rest_framework import exceptions
from rest_framework.request import Request
from rest_framework.views import APIView

from dstackd.core.access import Access, find_access, require_global_admin
from dstackd.core.api.wire import AlwaysJson, Body, ClientVersion, client_version, parse_body, parse_query
from dstackd.core.concealing import conceal
from dstackd.core.models import Project, ProjectRole, User

Handler = TypeVar("Handler", bound=Callable[..., object])
Guard = Callable[[Access], None]  # Its docstring says whom it lets in.

_PATH_PART = re.compile(r"<(?:\w+:)?(\w+)>")


def path_of(pattern: str) -> str:
    """Django's pattern, as in `/api/project/{project_name}/runs/get`."""
    return "/" + _PATH_PART.sub(r"{\1}", pattern)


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


@dataclass(frozen=True)
class RoleGuard:
    role: ProjectRole

    def __call__(self, access: Access) -> None:
        access.require(self.role)


def at_least(role: ProjectRole) -> Guard:
    return RoleGuard(role)


ADMINS = at_least(ProjectRole.ADMIN)


READERS = at_least(ProjectRole.VIEWER)
MEMBERS = at_least(ProjectRole.USER)


class Callers(Enum):
    ANYONE = auto()  # Without a token too.
    USERS = auto()
    GLOBAL_ADMINS = auto()
    GUARDED = auto()  # Whom the route's guard lets into the project.


@dataclass(frozen=True)
class Route:
    """What the API's description, and the tests that walk every route, know of one."""

    pattern: str  # As Django's `path` takes it.
    method: str
    handler: Callable[..., object]
    callers: Callers
    guard: Guard | None = None
    # Set if the body is the multipart field `file`: the model of the URL's query.
    upload_query: type[BaseModel] | None = None

    @property
    def path(self) -> str:
        return path_of(self.pattern)

    @property
    def path_parts(self) -> list[str]:
        return _PATH_PART.findall(self.pattern)

    @property
    def body(self) -> type[BaseModel] | None:
        parameter = inspect.signature(self.handler).parameters.get("body")
        return parameter.annotation if parameter else None

    @property
    def reply(self) -> Any:
        return inspect.signature(self.handler).return_annotation

    @property
    def description(self) -> str:
        return inspect.getdoc(self.handler) or ""

    def admit(self, request: Request, project_name: str | None) -> Request | Call:
        """Return the handler's first argument, or refuse the caller."""
        if self.callers is Callers.ANYONE:
            return request
        call = Call(request)
        if self.callers is Callers.GLOBAL_ADMINS:
            require_global_admin(call.user)
        if self.guard is None or project_name is None:
            return call
        access = find_access(call.user, project_name)
        if access is None:
            raise exceptions.NotFound(f"Project '{project_name}' does not exist.")
        self.guard(access)
        return ProjectCall(request, access)


class Routes:
    """A module's routes. Handlers take the call and, if they have one, a parameter named `body`.

    A GET has its URL for a body. A handler's docstring and return annotation describe it in OpenAPI.
    To set a header, it may return that reply in an `HttpResponse`.
    """

    def __init__(self) -> None:
        self.records: list[Route] = []
        self.urls: list[URLPattern] = []

    def public(self, route: str, *, method: str = "post") -> Callable[[Handler], Handler]:
        """A route that needs no token. Its handler takes the request in place of a call."""
        return lambda handler: self._add(Route(f"api/{route}", method, handler, Callers.ANYONE), handler)

    def server(
        self,
        route: str,
        *,
        admins_only: bool = False,
        method: str = "post",
        upload_query: type[Body] | None = None,
    ) -> Callable[[Handler], Handler]:
        """A route for any user with a token, or for global admins."""
        callers = Callers.GLOBAL_ADMINS if admins_only else Callers.USERS
        return lambda handler: self._add(
            Route(f"api/{route}", method, handler, callers, upload_query=upload_query), handler
        )

    def project(
        self,
        route: str,
        guard: Guard = MEMBERS,
        *,
        under: str = "project",
        method: str = "post",
        upload_query: type[Body] | None = None,
    ) -> Callable[[Handler], Handler]:
        """A route within a project, for those whom `guard` lets in."""
        pattern = f"api/{under}/<slug:project_name>/{route}"
        return lambda handler: self._add(
            Route(pattern, method, handler, Callers.GUARDED, guard, upload_query), handler
        )

    def _add(self, route: Route, handler: Handler) -> Handler:
        self.records.append(route)
        self.urls.append(path(route.pattern, _view_of(route).as_view()))
        return handler


def _view_of(route: Route) -> type[APIView]:
    model = route.body

    class View(APIView):
        http_method_names = [route.method]
        content_negotiation_class = AlwaysJson
        body_model = model or Body
        if route.callers is Callers.ANYONE:
            authentication_classes = permission_classes = ()

        def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
            response = super().dispatch(request, *args, **kwargs)
            del self.response  # The view is in a cycle: see `_respond`.
            return response

        def get(self, request: Request, project_name: str | None = None, **parts: str) -> HttpResponseBase:
            call = route.admit(request, project_name)
            return _respond(call, parse_query(request, self.body_model, parts))

        def post(self, request: Request, project_name: str | None = None, **_: str) -> HttpResponseBase:
            call = route.admit(request, project_name)
            if route.upload_query and request.content_type.lower().startswith("multipart/"):
                return _respond(call, None)
            return _respond(call, parse_body(request, self.body_model))  # No field is ever ignored.

    def _respond(call: Request | Call, body: BaseModel | None) -> HttpResponseBase:
        """DRF's own response refers to itself, so pages of logs would pile up until the collector came by."""
        result = route.handler(call, body) if model else route.handler(call)
        if isinstance(result, HttpResponseBase):
            return result
        if isinstance(call, ProjectCall) and call.access.role == ProjectRole.VIEWER:
            result = conceal(result)
        return HttpResponse(to_json({} if result is None else result), content_type="application/json")

    return View
