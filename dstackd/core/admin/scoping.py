"""Which rows a visitor sees, and which actions they may take on them."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, TypeVar, cast

from django.core.exceptions import PermissionDenied
from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from unfold.admin import ModelAdmin

from dstackd.core.access import projects_of
from dstackd.core.admin.pages import actor_of, has_role
from dstackd.core.errors import Forbidden, NotFound
from dstackd.core.models import ProjectRole
from dstackd.core.text import quoted

Row = TypeVar("Row", bound=Model)


class ScopedAdmin(ModelAdmin, Generic[Row]):  # type: ignore[misc]  # The theme has no types.
    """A role is that in the row's project. None stands for a global admin."""

    project_field: ClassVar[str] = "project_id"  # From a row to its project's id, such as `run__project_id`.
    view_role: ClassVar[ProjectRole | None] = ProjectRole.VIEWER
    action_role: ClassVar[ProjectRole | None] = ProjectRole.USER
    action_roles: ClassVar[Mapping[str, ProjectRole | None]] = {}  # For the actions that take another.

    def scope(self, request: HttpRequest, role: ProjectRole | None) -> Q:
        """The rows for which the visitor has that role."""
        if actor_of(request).is_global_admin:
            return Q()
        if role is None:
            return Q(pk__in=[])
        return Q((f"{self.project_field}__in", projects_of(actor_of(request), role).values("id")))

    def may(self, request: HttpRequest, role: ProjectRole | None, row: Row) -> bool:
        scope = self.scope(request, role)
        return not scope or bool(self.model._base_manager.filter(scope, pk=row.pk).exists())

    def has_view_permission(self, request: HttpRequest, obj: Row | None = None) -> bool:
        return _may_ever(request, self.view_role)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Row]:
        rows: QuerySet[Row] = super().get_queryset(request)
        return rows.filter(self.scope(request, self.view_role))

    def get_actions(self, request: HttpRequest) -> dict[str, Any]:
        return {
            name: (self._guarded(action, self.role_for(name)), name, label)
            for name, (action, _, label) in super().get_actions(request).items()
            if _may_ever(request, self.role_for(name))
        }

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        """Django would pass over such an action without a word."""
        action = request.POST.get("action")
        if action in self.actions and action not in self.get_actions(request):
            raise PermissionDenied("Your role does not allow this action.")
        return cast(HttpResponse, super().changelist_view(request, extra_context))

    def role_for(self, action: str) -> ProjectRole | None:
        return self.action_roles.get(action, self.action_role)

    def _guarded(self, action: Callable[..., Any], role: ProjectRole | None) -> Callable[..., Any]:
        def act(page: "ScopedAdmin[Row]", request: HttpRequest, selected: QuerySet[Row]) -> Any:
            scope = self.scope(request, role)
            if not selected.exists():
                raise NotFound(f"Those {self.opts.verbose_name_plural} do not exist.")
            if scope and (others := list(selected.exclude(scope)[:5])):
                raise Forbidden(f"This takes the role '{role}' in the project of {quoted(map(str, others))}.")
            return action(page, request, selected.filter(scope))

        return act


def _may_ever(request: HttpRequest, role: ProjectRole | None) -> bool:
    """Which rows it goes for is the scope's business. Whoever has no project yet gets empty lists."""
    return role == ProjectRole.VIEWER or has_role(request, role)
