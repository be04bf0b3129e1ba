"""What the home says to somebody whose projects have had no run yet."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from django.db.models import QuerySet
from django.http import HttpRequest

from dstackd.core.admin.pages import actor_of, has_role
from dstackd.core.models import Project, ProjectRole
from runs.models import Run


@dataclass(frozen=True)
class FirstSteps:
    template: ClassVar[str] = "admin/home/first_steps.html"

    project: str | None  # None: the visitor is in no project.
    server_url: str
    has_machines: bool
    may_run: bool
    is_global_admin: bool
    title: str = "First steps"


def first_steps(
    request: HttpRequest, projects: QuerySet[Project], *, has_machines: bool
) -> Iterator[FirstSteps]:
    if not Run.objects.filter(project__in=projects).exists():
        yield FirstSteps(
            project=projects.order_by("created_at").values_list("name", flat=True).first(),
            server_url=request.build_absolute_uri("/").rstrip("/"),
            has_machines=has_machines,
            may_run=has_role(request, ProjectRole.USER),
            is_global_admin=actor_of(request).is_global_admin,
        )
