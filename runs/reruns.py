"""A new run from a finished one."""

import re
from itertools import count
from uuid import UUID

from django.db import transaction
from django.utils import timezone

from dstackd.core.errors import AlreadyExists, Refused
from dstackd.core.models import Project, User
from runs.actions import apply_run, get_run
from runs.code import EMPTY_HASHES, check_login
from runs.models import Run, Upload
from runs.specs.code import FileArchiveMapping, RemoteRepoData
from runs.specs.run import RunSpec

_LONGEST_NAME = 41
_SUFFIX = re.compile(r"-again(-\d+)?$")


def run_again(
    project: Project,
    *,
    name: str | None = None,
    run_id: UUID | None = None,
    new_name: str | None = None,
    actor: User,
) -> Run:
    """Submit a finished run's spec and code as the actor's own. A new name keeps the old run listed."""
    old = get_run(project, name=name, run_id=run_id)
    if old.finished_at is None:
        raise Refused(f"Run '{old}' is still active. Stop it first, or wait until it has finished.")
    given = RunSpec.model_validate(old.given_spec or old.spec)  # Today's policies judge it afresh.
    spec = given if old.user_id == actor.id else _without_its_owner(given)
    check_login(spec, project, actor)  # Before the uploads: a diff is as private as its repo.
    archives = _share_code(old, spec, actor)
    new_name = new_name or _next_name(old)
    if project.runs.existing().filter(name=new_name).exists():
        raise AlreadyExists(f"Run '{new_name}' exists already. Use another name.")
    configuration = spec.configuration.model_copy(update={"name": new_name})
    spec = spec.model_copy(
        update={"run_name": new_name, "configuration": configuration, "file_archives": archives}
    )
    return apply_run(project, spec, was_planned=lambda _: False, actor=actor)


def _without_its_owner(spec: RunSpec) -> RunSpec:
    """Git's credentials need no care here: a job clones with those of its own run's user."""
    repo = spec.repo_data
    if isinstance(repo, RemoteRepoData):
        repo = repo.model_copy(update={"repo_config_name": None, "repo_config_email": None})
    return spec.model_copy(update={"ssh_key_pub": None, "repo_data": repo})


@transaction.atomic
def _share_code(old: Run, spec: RunSpec, actor: User) -> list[FileArchiveMapping]:
    """Make the run's uploads the actor's too, and return its archives under the actor's ids."""
    code = None if spec.repo_code_hash in EMPTY_HASHES else spec.repo_code_hash
    # Locked, so that no sweep takes their bytes meanwhile.
    blobs = dict(old.uploads.order_by("id").select_for_update(of=["self"]).values_list("id", "blob_id"))
    has_repo = code in (None, *blobs.values())
    if not has_repo or any(archive.id not in blobs for archive in spec.file_archives):
        raise Refused(f"The code of run '{old}' is no longer kept. Apply its file with `dstack apply`.")

    def own(digest: str) -> UUID:
        fresh = {"used_at": timezone.now()}
        return Upload.objects.update_or_create(user=actor, blob_id=digest, defaults=fresh)[0].id

    if code is not None:
        own(code)
    return [archive.model_copy(update={"id": own(blobs[archive.id])}) for archive in spec.file_archives]


def _next_name(old: Run) -> str:
    """`train` gives `train-again`, then `train-again-2`. A bare number would make `llama-3` a `llama-4`."""
    stem, runs = _SUFFIX.sub("", old.name), Run.objects.existing().filter(project_id=old.project_id)
    taken = set(
        runs.filter(name__startswith=stem[:20], name__contains="-again").values_list("name", flat=True)
    )
    suffixes = ("-again" if number == 1 else f"-again-{number}" for number in count(1))
    names = (stem[: _LONGEST_NAME - len(suffix)] + suffix for suffix in suffixes)
    return next(name for name in names if name not in taken)
