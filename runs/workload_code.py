"""What a job's host is told of its repo and files."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from uuid import UUID

from django.db.models import F

from fleets.agent import protocol
from runs.job_specs import DEFAULT_REPO_DIR, JobSpec
from runs.models import Job, RepoLogin, Run, Upload
from runs.repos import NoLogin
from runs.specs.code import ExistingRepoAction, RemoteRepoData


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
        raise NoLogin(run.repo_name)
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
