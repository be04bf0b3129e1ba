"""Every failure, in the shapes that the dstack client reads."""

import logging
from typing import Any

from django.conf import settings
from django.core.exceptions import RequestDataTooBig, TooManyFieldsSent, TooManyFilesSent
from django.db import InterfaceError, OperationalError
from django.http import HttpRequest, JsonResponse
from django.views.decorators.csrf import csrf_exempt
from rest_framework.exceptions import APIException
from rest_framework.response import Response
from typing_extensions import TypedDict

from dstackd.core.api.wire import InvalidBody, Json
from dstackd.core.errors import Forbidden, MalformedDocument, Refused

# Routes of dstack's. A 404 is what its client expects of a server without them.
_LEFT_OUT = {
    "/presets/": "It keeps no presets. Describe the model as a `service`.",
    "/templates/": "It has no templates.",
    "/sshproxy/": "It has an SSH endpoint of its own.",
}

logger = logging.getLogger(__name__)


class ErrorDetail(TypedDict):
    msg: str
    """For people: the thing, the cause and the way out."""
    code: str
    """`error`, `resource_not_exists`, `resource_exists`, `backend_not_available` and a few more."""


class ErrorReply(TypedDict):
    detail: list[ErrorDetail]
    """Always one entry."""


class Problem(TypedDict):
    loc: list[str | int]
    """`body` or `query`, and then the way to the field."""
    msg: str
    type: str


class ProblemsReply(TypedDict):
    detail: list[Problem]


def error_body(message: str, code: str = "error") -> Json:
    return {"detail": [{"msg": message, "code": code}]}


def too_large_body(limit_bytes: int) -> Json:
    return error_body(f"The request's body is over the limit of {limit_bytes // 2**20} MiB.")


def handle_exception(error: Exception, context: dict[str, Any]) -> Response | None:
    match error:
        case InvalidBody():
            return Response({"detail": error.problems}, 422)
        case MalformedDocument():
            return Response({"detail": [{"loc": ["body"], "msg": str(error), "type": "malformed"}]}, 422)
        case Forbidden():
            return Response(error_body(str(error)), 403)
        case Refused():
            return Response(error_body(str(error), error.code), 400)
        case RequestDataTooBig():
            return Response(too_large_body(settings.DATA_UPLOAD_MAX_MEMORY_SIZE), 413)
        case TooManyFieldsSent() | TooManyFilesSent():
            return Response(error_body("The request has too many parameters or files."), 400)
        case OperationalError() | InterfaceError():
            logger.warning("A request failed on the database: %s", error)
            return Response(error_body("The database is unavailable. Try again."), 503)
        case APIException():
            headers = {"WWW-Authenticate": "Bearer"} if error.status_code == 401 else None
            return Response(error_body(str(error.detail)), error.status_code, headers=headers)
    return None


@csrf_exempt
def unknown_route(request: HttpRequest) -> JsonResponse:
    why = "".join(f" {reason}" for part, reason in _LEFT_OUT.items() if part in request.path)
    return JsonResponse(error_body(f"This server has no route {request.path}.{why}"), status=404)
