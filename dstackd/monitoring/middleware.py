"""Counts and times requests. No label takes a value that a stranger could choose."""

import time
from collections.abc import Callable
from functools import cache
from http import HTTPMethod

from django.http import HttpRequest, HttpResponseBase

from dstackd.core.api.routes import path_of
from dstackd.core.tallies import Histogram

NO_PROJECT = "None"  # As dstack spells it.
REQUEST_TIMES = Histogram(
    "dstack_server_request_duration_seconds",
    "How long HTTP requests took.",
    ("method", "endpoint", "http_status", "project_name"),
    (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
)

View = Callable[[HttpRequest], HttpResponseBase]

_real_projects: set[str] = set()  # Those for which a request has succeeded.


def time_requests(get_response: View) -> View:
    def timed(request: HttpRequest) -> HttpResponseBase:
        started_at = time.monotonic()
        response = get_response(request)
        match, status = request.resolver_match, response.status_code
        project = match.kwargs.get("project_name") if match else None
        if project and status == 200:
            _real_projects.add(project)
        REQUEST_TIMES.observe(
            time.monotonic() - started_at,
            str(request.method) if request.method in HTTPMethod.__members__ else "OTHER",
            _endpoint(match.route if match else ""),
            str(status),
            project if project in _real_projects else NO_PROJECT,
        )
        return response

    return timed


@cache
def _endpoint(route: str) -> str:
    if route.startswith("^api/"):
        return "__not_found__"
    if route.startswith("api/") or route in ("healthcheck", "metrics"):
        return path_of(route)
    return "__non_api__"
