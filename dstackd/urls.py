from django.contrib import admin
from django.urls import path, re_path
from django.views.generic import RedirectView

from backends import api as backends
from dstackd.core.api import auth, events, projects, secrets, server, tokens, users
from dstackd.core.api.errors import unknown_route
from dstackd.monitoring import api as monitoring
from dstackd.usage import api as usage
from dstackd.webhooks import api as webhooks
from fleets.api import audit, fleets, gateways, instances, volumes
from runs.api import files, gpus, logs, metrics, repos, runs

_API = (
    *(runs, logs, metrics, repos, files, gpus),
    *(fleets, instances, volumes, gateways, audit, backends),
    *(secrets, events, projects, users, tokens, auth),
    *(usage, webhooks),
)

ROUTES = [route for module in _API for route in module.routes.records]

urlpatterns = [
    *(url for module in _API for url in module.routes.urls),
    *server.urls,
    *monitoring.urls,
    re_path(r"^api/", unknown_route),
    path("admin/", admin.site.urls),
    path("", RedirectView.as_view(pattern_name="admin:index")),
]
