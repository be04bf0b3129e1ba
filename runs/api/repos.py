"""The client registers a repo before each run, even when there is none: its default, virtual one."""

from typing import Annotated

from django.utils import timezone
from pydantic import Field
from typing_extensions import TypedDict

from dstackd.core.api.routes import ProjectCall, Routes
from dstackd.core.api.wire import Body, Json, Names, parse_query
from dstackd.core.errors import NotFound
from dstackd.core.specs.schemas import holding
from runs import repos
from runs.api.files import uploaded_file
from runs.code import EMPTY_HASHES
from runs.models import DEFAULT_REPO_NAME, Repo
from runs.specs.code import RepoCreds, RepoInfo
from runs.uploads import store_upload

routes = Routes()


class RepoBody(Body):
    repo_id: Annotated[str, Field(min_length=1, max_length=200)]


class GetRepoBody(RepoBody):
    include_creds: bool = False


class InitRepoBody(RepoBody):
    repo_info: RepoInfo
    repo_creds: RepoCreds | None = None


class UploadCodeQuery(Body):
    repo_id: Annotated[str, Field(max_length=200)] = DEFAULT_REPO_NAME


class DeleteReposBody(Body):
    repos_ids: Names


class RepoReply(TypedDict):
    repo_id: str
    repo_info: Annotated[Json, holding(RepoInfo)]


class RepoWithCredsReply(RepoReply):
    repo_creds: RepoCreds | None


@routes.project("repos/list")
def list_repos(call: ProjectCall) -> list[RepoReply]:
    """List the repos."""
    return [_present(repo) for repo in call.project.repos.order_by("name")]


@routes.project("repos/get")
def get_repo(call: ProjectCall, body: GetRepoBody) -> RepoWithCredsReply:
    """Get a repo and, with `include_creds`, the caller's own credentials for it."""
    for repo in call.project.repos.filter(name=body.repo_id):
        creds = repos.find_creds(call.project, repo.name, call.user) if body.include_creds else None
        return {**_present(repo), "repo_creds": creds}
    raise NotFound(f"Repo '{body.repo_id}' does not exist in project '{call.project}'.")


@routes.project("repos/init")
def init_repo(call: ProjectCall, body: InitRepoBody) -> None:
    """Register a repo, and the caller's credentials for it."""
    repos.init_repo(call.project, body.repo_id, body.repo_info, body.repo_creds, user=call.user)


@routes.project("repos/delete")
def delete_repos(call: ProjectCall, body: DeleteReposBody) -> None:
    """Delete repos."""
    repos.delete_repos(call.project, body.repos_ids)


@routes.project("repos/upload_code", upload_query=UploadCodeQuery)
def upload_code(call: ProjectCall) -> None:
    """Upload a remote repo's diff, or another repo's tar archive, for a run's `repo_code_hash`."""
    file, digest = uploaded_file(call)
    name = parse_query(call.request, UploadCodeQuery, {}).repo_id
    repo = call.project.repos.filter(name=name).first()
    if repo is None and name != DEFAULT_REPO_NAME:
        raise repos.UnknownRepo(name, call.project)
    if digest not in EMPTY_HASHES:
        is_diff = repo is not None and repo.info["repo_type"] == "remote"
        store_upload(call.user, file, named=digest, kind="diff" if is_diff else "repo", now=timezone.now())


def _present(repo: Repo) -> RepoReply:
    return {"repo_id": repo.name, "repo_info": repo.info}
