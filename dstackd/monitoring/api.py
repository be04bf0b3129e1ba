from hmac import compare_digest

from django.conf import settings
from django.http import HttpResponse
from django.urls import path
from django.utils import timezone
from rest_framework.request import Request
from rest_framework.views import APIView

from dstackd.core.access import require_global_admin
from dstackd.core.api.authentication import BearerAuthentication
from dstackd.core.api.wire import AlwaysJson
from dstackd.monitoring.estate_metrics import add_estate_metrics
from dstackd.monitoring.exposition import CONTENT_TYPE, Page
from dstackd.monitoring.readiness import find_readiness
from dstackd.monitoring.server_metrics import add_server_metrics


class _View(APIView):
    authentication_classes = permission_classes = ()
    content_negotiation_class = AlwaysJson
    http_method_names = ["get", "head"]


class MetricsView(_View):
    def get(self, request: Request) -> HttpResponse:
        if not _has_prometheus_token(request):
            require_global_admin(BearerAuthentication().authenticate(request)[0])
        page, now = Page(), timezone.now()
        add_estate_metrics(page, now=now)
        add_server_metrics(page, now=now)
        return HttpResponse(page.text(), content_type=CONTENT_TYPE)

    def get_authenticate_header(self, request: Request) -> str:
        return "Bearer"  # Without one, no token would be 403 and not 401.


class ReadinessView(_View):
    def get(self, request: Request) -> HttpResponse:
        status, content = find_readiness()
        return HttpResponse(content, status=status, content_type="application/json")


def _has_prometheus_token(request: Request) -> bool:
    scheme, _, token = request.META.get("HTTP_AUTHORIZATION", "").partition(" ")
    if settings.PROMETHEUS_TOKEN is None or scheme.lower() != "bearer":
        return False
    return compare_digest(token.strip().encode("latin-1", "replace"), settings.PROMETHEUS_TOKEN.encode())


urls = [path("metrics", MetricsView.as_view()), path("readiness", ReadinessView.as_view())]
