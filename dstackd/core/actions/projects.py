from collections.abc import Collection
from uuid import UUID

from django.db import IntegrityError
from django.db.models import QuerySet
from django.dispatch import Signal
from django.utils import timezone

from dstackd.core.changes import atomic_changes
from dstackd.core.errors import AlreadyExists, NotFound, Refused
from dstackd.core.models import Member, Project, ProjectRole, User
from dstackd.core.names import PROJECT_NAME
from dstackd.core.prepared import prepared

MAX_PROJECTS_PER_USER = 10

# Sent with `project` before it is deleted. Higher apps raise `Refused` if they still have something in it.
deleting_project = Signal()


def create_project(name: str, *, owner: User, is_public: bool = False, actor: User | None) -> Project:
    PROJECT_NAME.check("project", name)
    try:
        with atomic_changes(actor) as changes:
            if not owner.is_global_admin:
                _keep_within_limit(owner)
            project = changes.create(Project(name=name, owner=owner, is_public=is_public))
            changes.create(Member(project=project, user=owner, role=ProjectRole.ADMIN))
            changes.record("Project created", project)
    except IntegrityError:
        raise AlreadyExists(f"Project '{name}' already exists.") from None
    return project


def update_project(project: Project, *, is_public: bool, actor: User) -> None:
    with atomic_changes(actor) as changes:
        project.is_public = is_public
        project.save(update_fields=["is_public"])
        changes.record(f"Project made {'public' if is_public else 'private'}", project)


def delete_projects(projects: Collection[Project], *, actor: User) -> None:
    """Delete all of them or none. Their secrets are erased; their runs and events stay in the admin."""
    with atomic_changes(actor) as changes:
        for project in sorted(projects, key=lambda project: project.id):
            lock_project(project)
            deleting_project.send(Project, project=project)
            project.secrets.all().delete()
            project.deleted_at = timezone.now()
            project.save(update_fields=["deleted_at"])
            changes.record("Project deleted", project)


def lock_project(project: Project) -> None:
    """Until this transaction ends, nobody else deletes the project, changes its members or names a run."""
    if not _lock_existing(project.id):
        raise NotFound(f"Project '{project}' does not exist.")


@prepared
def _lock_existing(project_id: UUID) -> QuerySet[Project, tuple[UUID]]:
    return Project.objects.existing().filter(id=project_id).select_for_update(no_key=True).values_list("id")


def _keep_within_limit(owner: User) -> None:
    User.objects.select_for_update(no_key=True).get(id=owner.id)  # Requests at once count one by one.
    if Project.objects.existing().filter(owner=owner).count() >= MAX_PROJECTS_PER_USER:
        raise Refused(f"User '{owner}' owns {MAX_PROJECTS_PER_USER} projects, the limit. Delete one first.")
