"""What users upload for their runs. The bytes are stored once, but each user must bring them to use them."""

from collections.abc import Collection
from datetime import datetime
from typing import IO, Literal
from uuid import UUID

from django.conf import settings
from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet

from dstackd.core.errors import NotFound, Refused
from dstackd.core.models import User
from fleets.agent.code.archives import BadArchive, check_archive
from fleets.blobs import hash_of, prune_blobs, store_blob
from fleets.models import Blob
from runs.models import Run, Upload
from runs.specs.run import RunSpec

_PRUNED_AT_ONCE = 500

Kind = Literal["diff", "repo", "files"]  # The last two are archives.


def too_large() -> Refused:
    return Refused(
        f"The upload is over this server's limit of {settings.UPLOAD_LIMIT_MIB} MiB for each entry of "
        "`files`, and for a repo's local changes. Leave large files out with `.gitignore`, "
        "or raise DSTACKD_UPLOAD_LIMIT_MIB on the server."
    )


def store_upload(user: User, file: IO[bytes], *, named: str, kind: Kind, now: datetime) -> Upload:
    """The client names a file after its hash."""
    size = file.seek(0, 2)
    if size > settings.UPLOAD_LIMIT_MIB * 2**20:
        raise too_large()
    if hash_of(file) != named:
        raise Refused("The upload's file name is not the SHA-256 of its content. It may be damaged.")
    if kind != "diff":
        file.seek(0)
        try:
            check_archive(file, has_root=kind == "files")
        except BadArchive as error:
            raise Refused(f"The archive is refused: {error}.") from None
    blob = store_blob(file, named, size, now=now)
    return Upload.objects.update_or_create(user=user, blob=blob, defaults={"used_at": now})[0]


def find_upload(user: User, digest: str, *, now: datetime) -> Upload:
    uploads = Upload.objects.filter(user=user, blob_id=digest)
    if not uploads.update(used_at=now):  # Whoever asks is about to use it.
        raise NotFound(f"You have uploaded no archive with the hash '{digest}'.")
    return uploads.get()


def check_archives(spec: RunSpec, user: User) -> None:
    if spec.file_archives:
        _require_archives(spec, set(_named_by(spec, user).values_list("id", flat=True)))


def claim_uploads(spec: RunSpec, user: User, *, now: datetime) -> list[Upload]:
    """Call in the transaction that creates the run, and give them to it."""
    if not spec.file_archives and spec.repo_code_hash is None:
        return []
    uploads = list(_named_by(spec, user).order_by("id").select_for_update())
    _require_archives(spec, [upload.id for upload in uploads])
    if spec.repo_code_hash not in (None, *(upload.blob_id for upload in uploads)):
        raise NotFound("You have not uploaded the code that `repo_code_hash` names. Apply again.")
    # A sweep that waits for these rows does not see the new run, but it does see this.
    Upload.objects.filter(id__in=[upload.id for upload in uploads]).update(used_at=now)
    return uploads


def prune_uploads(*, now: datetime) -> None:
    cutoff = now - settings.CODE_KEPT_FOR
    needing = Run.objects.filter(Q(finished_at=None) | Q(finished_at__gte=cutoff), uploads=OuterRef("pk"))
    stale = Upload.objects.filter(~Exists(needing), used_at__lt=cutoff)
    while True:
        with transaction.atomic():
            locked = stale.order_by("id").select_for_update(skip_locked=True)
            if not (ids := list(locked.values_list("id", flat=True)[:_PRUNED_AT_ONCE])):
                break
            Upload.objects.filter(id__in=ids).delete()
    unwanted = Blob.objects.filter(~Exists(Upload.objects.filter(blob=OuterRef("pk"))))
    prune_blobs(unwanted, stored_before=cutoff)


def _named_by(spec: RunSpec, user: User) -> QuerySet[Upload]:
    ids = [archive.id for archive in spec.file_archives]
    return Upload.objects.filter(Q(id__in=ids) | Q(blob_id=spec.repo_code_hash or ""), user=user)


def _require_archives(spec: RunSpec, own_ids: Collection[UUID]) -> None:
    for archive in spec.file_archives:
        if archive.id not in own_ids:
            raise NotFound(f"You have no archive {archive.id}, for '{archive.path}'. Apply again.")
