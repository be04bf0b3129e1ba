"""The client registers a repo before each run, even when there is none: its default, virtual one."""

from typing import Annotated

from pydantic import Field

from dstackd.core.api.routes import ProjectCall, Routes
from dstackd.core.api.wire import Body, Json, Names
from dstackd.core.errors import NotFound, Refused
from runs.admission import EMPTY_ARCHIVE
from runs.models import Repo
from runs.specs.code import RepoCreds, RepoInfo, VirtualRepoData

routes = Routes()


class RepoBody(Body):
    repo_id: Annotated[str, Field(min_length=1, max_length=200)]


class GetRepoBody(RepoBody):
    include_creds: bool = False


class InitRepoBody(RepoBody):
    repo_info: RepoInfo
    repo_creds: RepoCreds | None = None


class DeleteReposBody(Body):
    repos_ids: Names


@routes.project("repos/list")
def list_repos(call: ProjectCall) -> list[Json]:
    return [_present(repo) for repo in call.project.repos.order_by("name")]


@routes.project("repos/get")
def get_repo(call: ProjectCall, body: GetRepoBody) -> Json:
    for repo in call.project.repos.filter(name=body.repo_id):
        return _present(repo) | {"repo_creds": None}
    raise NotFound(f"Repo '{body.repo_id}' does not exist in project '{call.project}'.")


@routes.project("repos/init")
def init_repo(call: ProjectCall, body: InitRepoBody) -> None:
    if not isinstance(body.repo_info, VirtualRepoData) or body.repo_creds is not None:
        raise Refused("`repos` is not supported by this server. Clone the repo in `commands`.")
    Repo.objects.get_or_create(
        project=call.project, name=body.repo_id, defaults={"info": body.repo_info.model_dump()}
    )


@routes.project("repos/delete")
def delete_repos(call: ProjectCall, body: DeleteReposBody) -> None:
    call.project.repos.filter(name__in=body.repos_ids).delete()


@routes.project("repos/upload_code")
def upload_code(call: ProjectCall) -> None:
    upload = call.request.FILES.get("file")
    if upload is None:
        raise Refused("Send the code as the multipart field `file`.")
    if upload.read() != EMPTY_ARCHIVE:
        raise Refused("Uploading code is not supported by this server. Fetch it in `commands`.")


def _present(repo: Repo) -> Json:
    return {"repo_id": repo.name, "repo_info": repo.info}
