"""The sidebar. Each visitor gets the pages that are of use to them."""

from typing import Any

from django.apps import apps
from django.http import HttpRequest
from django.urls import reverse

from dstackd.core.admin.pages import has_role, site
from dstackd.core.admin.sections import list_url
from dstackd.core.models import ProjectRole

# A page is a model's label or the name of its URL, and an icon is one of the Material Symbols.
_GROUPS = {
    "": [("Home", "dashboard", "index"), ("Apply", "play_circle", "apply"), ("Usage", "payments", "usage")],
    "Work": [
        ("Runs", "rocket_launch", "runs.Run"),
        ("Jobs", "terminal", "runs.Job"),
        ("Parameter sweeps", "stacks", "runs.ParameterSweep"),
        ("Events", "history", "core.Event"),
    ],
    "Machines": [
        ("Fleets", "grid_view", "fleets.Fleet"),
        ("Instances", "dns", "fleets.Instance"),
        ("Exports", "share", "fleets.Export"),
        ("Imported fleets", "input", "fleets.ImportedFleet"),
        ("Volumes", "hard_drive", "fleets.Volume"),
        ("Gateways", "lan", "fleets.Gateway"),
        ("Offers", "sell", "offers"),
        ("Backends", "cloud", "backends.Account"),
        ("Cloud audit", "fact_check", "fleets.AuditedAccount"),
        ("Orphans", "report", "fleets.Orphan"),
    ],
    "Settings": [
        ("Projects", "folder", "core.Project"),
        ("Allowances", "balance", "core.Allowance"),
        ("Users", "group", "core.User"),
        ("Tokens", "key", "core.Token"),
        ("Secrets", "lock", "core.Secret"),
        ("Webhooks", "webhook", "webhooks.Webhook"),
        ("Schedule", "schedule", "django_celery_beat.PeriodicTask"),
    ],
}


def menu(request: HttpRequest) -> list[dict[str, Any]]:
    return [
        {
            "title": group,
            "items": [
                {"title": title, "icon": icon, "link": url, "active": _is_at(request, url)}
                for title, icon, page in pages
                if (url := _url_for(request, page))
            ],
        }
        for group, pages in _GROUPS.items()
    ]


def _url_for(request: HttpRequest, page: str) -> str | None:
    if "." in page:
        model = apps.get_model(page)
        return list_url(model) if site.get_model_admin(model).has_view_permission(request) else None
    return reverse(f"admin:{page}") if page != "apply" or has_role(request, ProjectRole.USER) else None


def _is_at(request: HttpRequest, url: str) -> bool:
    return request.path == url if url == reverse("admin:index") else request.path.startswith(url)
