"""A run's repo and files: what is refused at submit, and what its host is told."""

import hashlib
import re
import tarfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from uuid import UUID

from django.db.models import F

from dstackd.core.errors import Refused
from dstackd.core.models import Project, User
from fleets.agent import protocol
from runs.job_specs import DEFAULT_REPO_DIR, JobSpec
from runs.models import DEFAULT_REPO_NAME, Job, RepoLogin, Run, Upload
from runs.repos import UnknownRepo, find_creds
from runs.specs.code import ExistingRepoAction, RemoteRepoData
from runs.specs.run import RunSpec

MAX_ARCHIVES = 200
MAX_PATH_LENGTH = 1024
# What older clients upload when there is no code: an empty diff, or an empty archive.
EMPTY_HASHES = {hashlib.sha256(content).hexdigest() for content in (b"", bytes(tarfile.RECORDSIZE))}

# A password, or a name as long as a token. Some git servers put a plain name in every address.
_LOGIN_IN_URL = re.compile(r"\s*(https?://[^/]{20,}|[a-z]+://[^/:]*:[^/]*)@", re.IGNORECASE)


def check_code(spec: RunSpec, project: Project) -> None:
    """For a spec as it was sent."""
    if (spec.repo_id is None) != (spec.repo_data is None):
        raise Refused("`repo_id` and `repo_data` go together. Send both or neither.")
    name = spec.repo_id or DEFAULT_REPO_NAME
    if name != DEFAULT_REPO_NAME and not project.repos.filter(name=name).exists():
        raise UnknownRepo(name, project)
    _check_was_prepared(spec)
    _check_paths(spec)
    if any(_LOGIN_IN_URL.match(repo.url or "") for repo in spec.configuration.repos):
        raise Refused(
            "The `url` in `repos` holds a login, which every member of the project could read. "
            "Remove it, and give the token to `dstack init --token`."
        )
    if isinstance(spec.repo_data, RemoteRepoData):
        _check_revision(spec.repo_data)


def check_login(spec: RunSpec, project: Project, user: User) -> None:
    if isinstance(spec.repo_data, RemoteRepoData) and not find_creds(project, spec.repo_id or "", user):
        raise _no_login(spec.repo_id or "")


def _check_was_prepared(spec: RunSpec) -> None:
    """`repos` and `files` are orders to the client. Unless it has carried them out, they would be lost."""
    configuration = spec.configuration
    if len(configuration.files) > len(spec.file_archives):
        raise Refused("`files` were not uploaded. Use the dstack client, or list them in `file_archives`.")
    has_repo = spec.repo_id not in (None, DEFAULT_REPO_NAME) or spec.repo_code_hash is not None
    is_no_repo_option = spec.repo_id is not None and spec.configuration_path is not None
    if configuration.repos and not has_repo and not is_no_repo_option:
        raise Refused(
            "`repos` is set, but the run comes with no repo. Use `dstack apply`, or pass the repo too: "
            "as `repo` in the Python API, or as `repo_id` and `repo_data`."
        )


def _check_paths(spec: RunSpec) -> None:
    if len(spec.file_archives) > MAX_ARCHIVES:
        raise Refused(f"`files` has more than {MAX_ARCHIVES} entries. List their folder instead.")
    paths = [entry.path for entry in spec.file_archives] + [repo.path for repo in spec.configuration.repos]
    for path in filter(None, [*paths, spec.repo_dir]):
        if len(path) > MAX_PATH_LENGTH:
            raise Refused(f"A path in `files` or `repos` is longer than {MAX_PATH_LENGTH} characters.")
        if re.match(r"~[^/]", path):
            raise Refused(f"'{path}' is in another user's home. Use `~` or a full path.")


def _check_revision(data: RemoteRepoData) -> None:
    if data.repo_hash is not None and not re.fullmatch(r"[0-9a-fA-F]{4,64}", data.repo_hash):
        raise Refused(f"'{data.repo_hash[:80]}' is not the hash of a commit. For a name, use `branch`.")
    if data.repo_branch is not None and not re.fullmatch(r"(?!-)[^\x00-\x20\x7f]{1,255}", data.repo_branch):
        raise Refused(f"'{data.repo_branch[:80]}' cannot be the name of a branch.")
    if any(len(text or "") > 255 for text in (data.repo_config_name, data.repo_config_email)):
        raise Refused("Git's `user.name` or `user.email` is longer than 255 characters.")


def _no_login(repo_name: str) -> Refused:
    return Refused(f"You have no address or credentials for the repo '{repo_name}'. Run `dstack init`.")


@dataclass(frozen=True)
class CodeSupplies:
    """What some jobs of one project need beyond their specs."""

    blobs: Mapping[UUID | str, protocol.Blob] = field(default_factory=dict)  # By upload, and by hash.
    logins: Mapping[tuple[str, UUID], RepoLogin] = field(default_factory=dict)  # By repo and user.


def load_code_supplies(project_id: UUID, jobs: Collection[Job]) -> CodeSupplies:
    """Two queries, or none if no job has code. Specs are not parsed: that may fail, but only for its job."""
    runs = [job.run for job in jobs if job.spec.get("repo_data") or job.spec.get("file_archives")]
    if not runs:
        return CodeSupplies()
    blobs: dict[UUID | str, protocol.Blob] = {}
    uploads = Upload.objects.filter(runs__in=runs).values_list("id", "blob_id", "blob__size")
    for upload_id, digest, size in uploads:
        blobs[upload_id] = blobs[digest] = {"hash": digest, "size": size}
    logins = RepoLogin.objects.annotate(repo_name=F("repo__name")).filter(
        repo__project_id=project_id,
        repo__name__in={run.repo_name for run in runs},
        user__in={run.user_id for run in runs},
    )
    return CodeSupplies(blobs, {(login.repo_name, login.user_id): login for login in logins})


def build_code(job: Job, supplies: CodeSupplies, *, in_container: bool) -> protocol.Code | None:
    """Raises `Refused` if the credentials have been removed."""
    spec = job.job_spec
    archives: list[protocol.Archive] = [
        {"path": archive.path, "upload": supplies.blobs[archive.id]} for archive in spec.file_archives
    ]
    if spec.repo_data is None:
        return {"repo": None, "archives": archives} if archives else None
    # The root of a shared host is no place for a repo that nobody asked to have there.
    is_unasked = spec.repo_exists_action is None and spec.repo_dir == DEFAULT_REPO_DIR
    repo: protocol.Repo = {
        "path": "." if is_unasked and not in_container else spec.repo_dir,
        "if_exists": "skip" if spec.repo_exists_action is ExistingRepoAction.SKIP else "error",
        "clone": _build_clone(spec, job.run, supplies),
        "upload": supplies.blobs[spec.repo_code_hash] if spec.repo_code_hash else None,
    }
    return {"repo": repo, "archives": archives}


def _build_clone(spec: JobSpec, run: Run, supplies: CodeSupplies) -> protocol.Clone | None:
    data = spec.repo_data
    if not isinstance(data, RemoteRepoData):
        return None
    if (login := supplies.logins.get((run.repo_name, run.user_id))) is None:
        raise _no_login(run.repo_name)
    return {
        "url": login.creds.clone_url,
        "token": login.creds.oauth_token,
        "private_key": login.creds.private_key,
        "branch": data.repo_branch,
        "commit": data.repo_hash,
        "single_branch": spec.single_branch,
        "user_name": data.repo_config_name,
        "user_email": data.repo_config_email,
    }
