"""A project's repos. Each user has their own address and credentials for one."""

import re
from collections.abc import Collection
from urllib.parse import urlsplit

from django.db import transaction
from django.db.models import Exists, OuterRef, Q

from dstackd.core.encryption import encrypt
from dstackd.core.errors import Refused
from dstackd.core.models import Project, User
from dstackd.core.text import quoted
from runs.models import Repo, RepoLogin, Run
from runs.specs.code import RemoteRepoInfo, RepoCreds, RepoInfo

MAX_CREDENTIALS_LENGTH = 32 * 1024

_HOST = r"(?:\w[\w.-]*|\[[0-9A-Fa-f:.]+\])(?::[0-9]{1,5})?"
_CLONE_URL = re.compile(rf"(?:https?://|ssh://(?:\w[\w.+%-]*@)?){_HOST}/[^\x00-\x1f\x7f]*")


class UnknownRepo(Refused):
    code = "repo_does_not_exist"

    def __init__(self, name: str, project: Project) -> None:
        super().__init__(f"Repo '{name}' does not exist in project '{project}'. Run `dstack init`.")


class NoLogin(Refused):
    def __init__(self, name: str) -> None:
        super().__init__(f"You have no address or credentials for the repo '{name}'. Run `dstack init`.")


def init_repo(project: Project, name: str, info: RepoInfo, creds: RepoCreds | None, *, user: User) -> None:
    """Without `creds`, the user's own are forgotten."""
    if creds is not None:
        _check_creds(info, creds)
    fields = info.model_dump()
    with transaction.atomic():
        repo, _ = Repo.objects.update_or_create(project=project, name=name, defaults={"info": fields})
        if creds is None:
            repo.logins.filter(user=user).delete()
        else:
            encrypted = encrypt(creds.model_dump_json())
            repo.logins.update_or_create(user=user, defaults={"encrypted_creds": encrypted})


def delete_repos(project: Project, names: Collection[str]) -> None:
    """All of them or none. A retry or the next trigger would need the credentials."""
    repos = project.repos.filter(name__in=names)
    cloned = repos.filter(info__repo_type="remote").values("name")
    if active := project.runs.unfinished().filter(repo_name__in=cloned).values_list("name", flat=True)[:10]:
        raise Refused(f"A repo that active runs clone cannot be deleted. Stop {quoted(active)} first.")
    repos.delete()


def find_creds(project: Project, name: str, user: User) -> RepoCreds | None:
    login = RepoLogin.objects.filter(repo__project=project, repo__name=name, user=user).first()
    return login.creds if login else None


def prune_logins() -> None:
    """Those of deleted users and projects, once their last run has finished."""
    active = Run.objects.unfinished().filter(user=OuterRef("user"), project=OuterRef("repo__project"))
    orphaned = Q(user__deleted_at__isnull=False) | Q(repo__project__deleted_at__isnull=False)
    RepoLogin.objects.filter(orphaned, ~Exists(active)).delete()


def _check_creds(info: RepoInfo, creds: RepoCreds) -> None:
    """No message shows a value: even the address may hold a password."""
    if not isinstance(info, RemoteRepoInfo):
        raise Refused("Only a remote repo has `repo_creds`.")
    if len(creds.model_dump_json()) > MAX_CREDENTIALS_LENGTH:
        raise Refused(f"`repo_creds` are over the limit of {MAX_CREDENTIALS_LENGTH // 1024} KiB.")
    if not _CLONE_URL.fullmatch(creds.clone_url) or not _can_be_split(creds.clone_url):
        raise Refused(
            "`clone_url` must look like https://host/path or ssh://user@host/path. "
            "Send a token as `oauth_token`, not in the address."
        )
    is_ssh = creds.clone_url.startswith("ssh:")
    if is_ssh != bool(creds.private_key) or (is_ssh and creds.oauth_token):
        raise Refused("An ssh:// `clone_url` needs a `private_key`. Any other may have an `oauth_token`.")
    if creds.oauth_token and not creds.oauth_token.isprintable():
        raise Refused("`oauth_token` holds a line break or another control character.")


def _can_be_split(url: str) -> bool:
    try:
        return urlsplit(url).port != 0
    except ValueError:
        return False
