"""A run's repo and files: what is refused at submit."""

import hashlib
import re
import tarfile

from dstackd.core.errors import Refused
from dstackd.core.models import Project, User
from runs.models import DEFAULT_REPO_NAME
from runs.repos import NoLogin, UnknownRepo, find_creds
from runs.specs.code import RemoteRepoData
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
        raise NoLogin(spec.repo_id or "")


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
