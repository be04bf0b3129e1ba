"""What the log viewer asks for."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import ClassVar
from uuid import UUID

from django.core.exceptions import BadRequest
from django.http import HttpRequest, HttpResponse, JsonResponse, StreamingHttpResponse
from django.utils.http import content_disposition_header

from dstackd.core.admin.pages import has_role, page
from dstackd.core.errors import NotFound
from dstackd.core.models import ProjectRole
from runs.log_reading import MAX_PHRASE_LENGTH, Log
from runs.models import Job


@dataclass(frozen=True)
class LogViewer:
    template: ClassVar[str] = "admin/runs/log.html"

    job: Job | None
    choices: Sequence[Job] = ()
    title: str = "Log"
    longest_phrase: int = MAX_PHRASE_LENGTH


@page("runs/job/<uuid:job_id>/log/", "runs_job_log")
def read_log(request: HttpRequest, job_id: UUID) -> HttpResponse:
    """The window that starts at `from` or ends at `before`, and by default the last."""
    job = _find_job(request, job_id)  # First: a job that had finished by then has all of its output stored.
    log = Log(job.id)
    if "from" in request.GET:
        window = log.window_from(_offset(request, "from", 0))
    else:
        window = log.window_before(_offset(request, "before", log.size))
    return JsonResponse(asdict(window) | {"size": log.size, "is_finished": job.is_finished})


@page("runs/job/<uuid:job_id>/log/search/", "runs_job_search")
def search_log(request: HttpRequest, job_id: UUID) -> HttpResponse:
    log, phrase = Log(_find_job(request, job_id).id), request.GET.get("q", "")
    if not 0 < len(phrase) <= MAX_PHRASE_LENGTH:
        raise BadRequest(f"`q` must have 1 to {MAX_PHRASE_LENGTH} characters.")
    return JsonResponse(asdict(log.search(phrase, _offset(request, "from", 0))) | {"size": log.size})


@page("runs/job/<uuid:job_id>/log/download/", "runs_job_download")
def download_log(request: HttpRequest, job_id: UUID) -> StreamingHttpResponse:
    job = _find_job(request, job_id)
    disposition = content_disposition_header(True, f"{job.name}-attempt-{job.submission_num + 1}.log")
    return StreamingHttpResponse(
        Log(job.id).blocks(), content_type="text/plain", headers={"Content-Disposition": disposition}
    )


def _find_job(request: HttpRequest, job_id: UUID) -> Job:
    job = Job.objects.only("name", "project_id", "status", "submission_num").filter(id=job_id).first()
    if job is None or not has_role(request, ProjectRole.VIEWER, job.project_id):
        raise NotFound(f"Job '{job_id}' does not exist.")
    return job


def _offset(request: HttpRequest, name: str, default: int) -> int:
    text = request.GET.get(name, str(default))
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise BadRequest(f"`{name}` must be a number of bytes.")
    return int(text)
