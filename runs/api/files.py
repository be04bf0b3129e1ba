"""The archives behind `files`. They belong to a user, not to a project."""

from typing import IO, Annotated, cast
from uuid import UUID

from django.utils import timezone
from pydantic import Field
from typing_extensions import TypedDict

from dstackd.core.api.routes import Call, Routes
from dstackd.core.api.wire import Body
from dstackd.core.errors import Refused
from runs.models import Upload
from runs.uploads import find_upload, store_upload

routes = Routes()


class HashBody(Body):
    hash: Annotated[str, Field(max_length=200)]


class ArchiveReply(TypedDict):
    id: UUID
    """For a run spec's `file_archives`."""
    hash: str


@routes.server("files/get_archive_by_hash")
def get_archive_by_hash(call: Call, body: HashBody) -> ArchiveReply:
    """Find an archive that the caller has uploaded, by its SHA-256."""
    return _present(find_upload(call.user, body.hash, now=timezone.now()))


@routes.server("files/upload_archive", upload_query=Body)
def upload_archive(call: Call) -> ArchiveReply:
    """Upload a tar archive for a run's `files`."""
    file, name = uploaded_file(call)
    return _present(store_upload(call.user, file, named=name, kind="files", now=timezone.now()))


def uploaded_file(call: Call) -> tuple[IO[bytes], str]:
    """Its content and its name."""
    upload = call.request.FILES.get("file")
    if upload is None:
        raise Refused("Send the upload as the multipart field `file`.")
    return cast(IO[bytes], upload.file), upload.name


def _present(upload: Upload) -> ArchiveReply:
    return {"id": upload.id, "hash": upload.blob_id}
