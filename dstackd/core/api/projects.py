from datetime import datetime
from typing import Annotated, Any, cast
from uuid import UUID

from django.db.models import Prefetch, Q, QuerySet
from django.dispatch import Signal
from pydantic import Field
from typing_extensions import TypedDict

from dstackd.core.access import Access, find_access, require_global_admin, visible_projects
from dstackd.core.actions import members, projects, users
from dstackd.core.api.paging import NamedPage
from dstackd.core.api.routes import ADMINS, READERS, Call, ProjectCall, Routes, at_least
from dstackd.core.api.users import UserReply, present_user
from dstackd.core.api.wire import MAX_LIST_ITEMS, Body, Names, SearchText
from dstackd.core.errors import NotFound
from dstackd.core.models import Member, Project, ProjectRole, User

routes = Routes()

# Sent with `project` when a member asks for it. Higher apps return the fields that are theirs.
presenting_project = Signal()


class ListProjectsBody(NamedPage):
    include_not_joined: bool = True
    username: str | None = None


class CreateProjectBody(Body):
    project_name: str
    is_public: bool = False
    templates_repo: None = None  # Templates are not supported, but the client sends their fields.


class UpdateProjectBody(Body):
    is_public: bool | None = None
    templates_repo: None = None
    reset_templates_repo: bool = False


class DeleteProjectsBody(Body):
    projects_names: Names


class MemberBody(Body):
    username: SearchText
    project_role: ProjectRole


class MembersBody(Body):
    members: Annotated[list[MemberBody], Field(max_length=MAX_LIST_ITEMS)]

    def roles(self) -> dict[User, ProjectRole]:
        return {members.find_user(member.username): member.project_role for member in self.members}


class RemoveMembersBody(Body):
    usernames: Annotated[list[SearchText], Field(max_length=MAX_LIST_ITEMS)]


class MemberPermissions(TypedDict):
    can_manage_ssh_fleets: bool
    can_manage_secrets: bool


class MemberReply(TypedDict):
    user: UserReply
    project_role: ProjectRole
    read_only: bool
    permissions: MemberPermissions


class ProjectBackend(TypedDict):
    name: str
    config: dict[str, Any]


class ProjectReply(TypedDict):
    project_id: UUID
    project_name: str
    owner: UserReply
    created_at: datetime
    backends: list[ProjectBackend]
    members: list[MemberReply]
    is_public: bool


class CountedProjects(TypedDict):
    total_count: int
    projects: list[ProjectReply]


def members_or_anyone_if_public(access: Access) -> None:
    """Members of any role and, if the project is public, any user."""
    if not access.project.is_public:
        access.require(ProjectRole.VIEWER)


@routes.server("projects/list")
def list_projects(call: Call, body: ListProjectsBody) -> list[ProjectReply] | CountedProjects:
    """List your projects, and public ones unless `include_not_joined` is false."""
    if body.username in (None, call.user.name):
        user = call.user
    else:
        require_global_admin(call.user)
        user = users.get_user(body.username or "")
    visible = Q(id__in=visible_projects(user).values("id"))
    if body.include_not_joined:
        visible |= Q(is_public=True)
    rows = _with_members(Project.objects.existing().filter(visible))
    answer = body.answer("projects", rows, lambda project: {**_present_project(project, call)})
    return cast(list[ProjectReply] | CountedProjects, answer)


@routes.server("projects/create")
def create_project(call: Call, body: CreateProjectBody) -> ProjectReply:
    """Create a project, with you as its admin."""
    project = projects.create_project(
        body.project_name, owner=call.user, is_public=body.is_public, actor=call.user
    )
    return _present_afresh(project, call)


@routes.server("projects/delete")
def delete_projects(call: Call, body: DeleteProjectsBody) -> None:
    """Delete projects of which you are an admin, all or none."""
    doomed = []
    for name in set(body.projects_names):
        access = find_access(call.user, name)
        if access is None:
            raise NotFound(f"Project '{name}' does not exist.")
        access.require(ProjectRole.ADMIN)
        doomed.append(access.project)
    projects.delete_projects(doomed, actor=call.user)


@routes.project("get", members_or_anyone_if_public, under="projects")
def get_project(call: ProjectCall) -> ProjectReply:
    """Get a project with its members. Only members get its backends."""
    presented = _present_afresh(call.project, call)
    if call.access.has(ProjectRole.VIEWER):
        for _, fields in presenting_project.send(Project, project=call.project):
            presented |= cast(ProjectReply, fields)
    return presented


@routes.project("update", ADMINS, under="projects")
def update_project(call: ProjectCall, body: UpdateProjectBody) -> ProjectReply:
    """Make a project public or private."""
    if body.is_public is not None:
        projects.update_project(call.project, is_public=body.is_public, actor=call.user)
    return _present_afresh(call.project, call)


@routes.project("set_members", at_least(ProjectRole.MANAGER), under="projects")
def set_members(call: ProjectCall, body: MembersBody) -> ProjectReply:
    """Replace the members. Only an admin may change who is an admin."""
    members.set_members(call.access, body.roles(), keep_viewers=_is_dstack_client(call))
    return _present_afresh(call.project, call)


@routes.project("add_members", members_or_anyone_if_public, under="projects")
def add_members(call: ProjectCall, body: MembersBody) -> ProjectReply:
    """As a manager, add members or change their roles; or join a public project as `user` or `viewer`."""
    members.add_members(call.access, body.roles())
    return _present_afresh(call.project, call)


@routes.project("remove_members", READERS, under="projects")
def remove_members(call: ProjectCall, body: RemoveMembersBody) -> ProjectReply:
    """As a manager, remove members; or leave the project."""
    members.remove_members(call.access, [members.find_user(name) for name in body.usernames])
    return _present_afresh(call.project, call)


def _with_members(rows: QuerySet[Project]) -> QuerySet[Project]:
    in_order = Member.objects.select_related("user").order_by("id")
    return rows.select_related("owner").prefetch_related(Prefetch("members", in_order))


def _is_dstack_client(call: Call) -> bool:
    """It fails on a role that it does not know, so it is shown viewers as users."""
    return "HTTP_X_API_VERSION" in call.request.META


def _present_afresh(project: Project, call: Call) -> ProjectReply:
    return _present_project(_with_members(Project.objects.all()).get(id=project.id), call)


def _present_project(project: Project, call: Call) -> ProjectReply:
    return {
        "project_id": project.id,
        "project_name": project.name,
        "owner": present_user(project.owner),
        "created_at": project.created_at,
        "backends": [],
        "members": [_present_member(project, member, call) for member in project.members.all()],
        "is_public": project.is_public,
    }


def _present_member(project: Project, member: Member, call: Call) -> MemberReply:
    role = ProjectRole(member.role)
    access = Access(member.user, project, role)
    may_write = access.has(ProjectRole.USER)
    return {
        "user": present_user(member.user),
        "project_role": ProjectRole.USER if role == ProjectRole.VIEWER and _is_dstack_client(call) else role,
        "read_only": not may_write,
        "permissions": {"can_manage_ssh_fleets": may_write, "can_manage_secrets": access.may_manage_secrets},
    }
