"""The API's description, and a page to browse it. They hold no data, so both are public."""

from collections.abc import Sequence
from functools import cache

from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_safe
from django.views.generic import TemplateView
from pydantic_core import to_json

from dstackd.core.api.routes import Route


def description_urls(routes: Sequence[Route]) -> list[URLPattern]:
    @cache
    def document() -> bytes:
        from dstackd.core.api.openapi.document import describe_api  # Most processes never need it.

        return to_json(describe_api(routes))

    @csrf_exempt
    @require_safe
    def serve(request: HttpRequest) -> HttpResponse:
        return HttpResponse(document(), content_type="application/json")

    return [
        path("openapi.json", serve, name="openapi"),
        path("api/docs", csrf_exempt(TemplateView.as_view(template_name="api/docs.html")), name="api_docs"),
    ]
