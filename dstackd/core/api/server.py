from importlib.metadata import version

from django.db import DatabaseError, connection
from django.http import HttpRequest, JsonResponse
from django.urls import path
from django.views.decorators.csrf import csrf_exempt

from dstackd.core.api.errors import error_body

# Clients and scripts compare `server_version` with dstack's releases, so it names the protocol.
PROTOCOL_VERSION = "0.22.5"


@csrf_exempt
def healthcheck(request: HttpRequest) -> JsonResponse:
    if request.method not in ("GET", "HEAD"):
        refusal = error_body(f'Method "{request.method}" not allowed.')
        return JsonResponse(refusal, status=405, headers={"Allow": "GET, HEAD"})
    try:
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1")
    except DatabaseError:
        return JsonResponse(error_body("The database is unavailable."), status=503)
    return JsonResponse({"status": "running"})


@csrf_exempt
def get_info(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"server_version": PROTOCOL_VERSION, "dstackd_version": version("dstackd")})


urls = [path("healthcheck", healthcheck), path("api/server/get_info", get_info)]
