from typing import Annotated, cast

from django.db.models import Prefetch, Q, QuerySet
from django.dispatch import Signal
from pydantic import Field

from dstackd.core.access import Access, find_access, require_global_admin, visible_projects
from dstackd.core.actions import members, projects, users
from dstackd.core.api.paging import NamedPage
from dstackd.core.api.routes import Call, ProjectCall, Routes, at_least
from dstackd.core.api.users import present_user
from dstackd.core.api.wire import MAX_LIST_ITEMS, Body, Json, Names, SearchText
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


def members_or_anyone_if_public(access: Access) -> None:
    if not access.project.is_public:
        access.require(ProjectRole.USER)


@routes.server("projects/list")
def list_projects(call: Call, body: ListProjectsBody) -> Json | list[Json]:
    if body.username in (None, call.user.name):
        user = call.user
    else:
        require_global_admin(call.user)
        user = users.get_user(body.username or "")
    visible = Q(id__in=visible_projects(user).values("id"))
    if body.include_not_joined:
        visible |= Q(is_public=True)
    return body.answer(
        "projects", _with_members(Project.objects.existing().filter(visible)), _present_project
    )


@routes.server("projects/create")
def create_project(call: Call, body: CreateProjectBody) -> Json:
    project = projects.create_project(
        body.project_name, owner=call.user, is_public=body.is_public, actor=call.user
    )
    return _present_afresh(project)


@routes.server("projects/delete")
def delete_projects(call: Call, body: DeleteProjectsBody) -> None:
    doomed = []
    for name in set(body.projects_names):
        access = find_access(call.user, name)
        if access is None:
            raise NotFound(f"Project '{name}' does not exist.")
        access.require(ProjectRole.ADMIN)
        doomed.append(access.project)
    projects.delete_projects(doomed, actor=call.user)


@routes.project("get", members_or_anyone_if_public, under="projects")
def get_project(call: ProjectCall) -> Json:
    presented = _present_afresh(call.project)
    if call.access.has(ProjectRole.USER):
        for _, fields in presenting_project.send(Project, project=call.project):
            presented |= cast(Json, fields)
    return presented


@routes.project("update", at_least(ProjectRole.ADMIN), under="projects")
def update_project(call: ProjectCall, body: UpdateProjectBody) -> Json:
    if body.is_public is not None:
        projects.update_project(call.project, is_public=body.is_public, actor=call.user)
    return _present_afresh(call.project)


@routes.project("set_members", at_least(ProjectRole.MANAGER), under="projects")
def set_members(call: ProjectCall, body: MembersBody) -> Json:
    members.set_members(call.access, body.roles())
    return _present_afresh(call.project)


@routes.project("add_members", members_or_anyone_if_public, under="projects")
def add_members(call: ProjectCall, body: MembersBody) -> Json:
    members.add_members(call.access, body.roles())
    return _present_afresh(call.project)


@routes.project("remove_members", under="projects")
def remove_members(call: ProjectCall, body: RemoveMembersBody) -> Json:
    members.remove_members(call.access, [members.find_user(name) for name in body.usernames])
    return _present_afresh(call.project)


def _with_members(rows: QuerySet[Project]) -> QuerySet[Project]:
    in_order = Member.objects.select_related("user").order_by("id")
    return rows.select_related("owner").prefetch_related(Prefetch("members", in_order))


def _present_afresh(project: Project) -> Json:
    return _present_project(_with_members(Project.objects.all()).get(id=project.id))


def _present_project(project: Project) -> Json:
    return {
        "project_id": project.id,
        "project_name": project.name,
        "owner": present_user(project.owner),
        "created_at": project.created_at,
        "backends": [],
        "members": [_present_member(project, member) for member in project.members.all()],
        "is_public": project.is_public,
    }


def _present_member(project: Project, member: Member) -> Json:
    access = Access(member.user, project, ProjectRole(member.role))
    return {
        "user": present_user(member.user),
        "project_role": member.role,
        "permissions": {"can_manage_ssh_fleets": True, "can_manage_secrets": access.may_manage_secrets},
    }
