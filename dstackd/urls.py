from django.contrib import admin
from django.urls import path, re_path

from backends import api as backends
from dstackd.core.admin.sign_in import front_door
from dstackd.core.api import auth, events, projects, secrets, server, tokens, users
from dstackd.core.api.errors import unknown_route
from dstackd.core.api.openapi.views import description_urls
from dstackd.monitoring import api as monitoring
from dstackd.usage import api as usage
from dstackd.usage.allowances import api as allowances
from dstackd.webhooks import api as webhooks
from fleets.api import audit, fleets, gateways, instances, sharing, volumes
from runs.api import files, gpus, logs, maintenance, metrics, parameter_sweeps, repos, runs, waiting

_API = (
    *(runs, waiting, parameter_sweeps, logs, metrics, repos, files, gpus),
    *(fleets, instances, maintenance, volumes, gateways, sharing, audit, backends),
    *(secrets, events, projects, users, tokens, auth),
    *(usage, allowances, webhooks),
)

ROUTES = [route for module in _API for route in module.routes.records]

urlpatterns = [
    *(url for module in _API for url in module.routes.urls),
    *server.urls,
    *monitoring.urls,
    *description_urls(ROUTES),
    re_path(r"^api/", unknown_route),
    path("admin/", admin.site.urls),
    path("", front_door),
]
