from django.contrib import admin
from django.urls import path, re_path
from django.views.generic import RedirectView

from backends import api as backends
from dstackd.core.api import events, projects, secrets, server, users
from dstackd.core.api.errors import unknown_route
from fleets.api import audit, fleets, gateways, instances, volumes
from runs.api import files, gpus, logs, metrics, repos, runs

_API = (
    *(runs, logs, metrics, repos, files, gpus),
    *(fleets, instances, volumes, gateways, audit, backends),
    *(secrets, events, projects, users),
)

urlpatterns = [
    *(url for module in _API for url in module.routes.urls),
    *server.urls,
    re_path(r"^api/", unknown_route),
    path("admin/", admin.site.urls),
    path("", RedirectView.as_view(pattern_name="admin:index")),
]
