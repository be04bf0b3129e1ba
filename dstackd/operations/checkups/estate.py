"""The doctor's checks of what the server works with. Hosts and clouds are judged by what is stored."""

import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

from django.conf import settings

from backends.models import Account
from dstackd.core.encryption import existing_keys, key_id
from dstackd.core.policies.registry import policies_in_use
from dstackd.monitoring.health import Check
from dstackd.operations.ciphertexts import take_census
from fleets.models import Instance
from fleets.statuses import Health

MOST_SHOWN = 10


def check_ciphertexts() -> Iterator[Check]:
    keys = existing_keys()
    census = take_census(keys)
    if census.unreadable:
        yield Check("key", False, f"No key fits some values: {census.losses}. Add their key after the first.")
    elif census.old:
        yield Check("key", False, f"Values that need an old key: {census.old}. Run `dstackd rotate-key`.")
    elif not keys:
        yield Check("key", True, "None is needed yet. The first start makes one.")
    else:
        others = " None needs the other keys." * (len(keys) > 1)
        yield Check("key", True, f"Every value is encrypted with the key {key_id(keys[0])}.{others}")


def check_hosts() -> Iterator[Check]:
    instances = Instance.objects.in_service().select_related("project").order_by("project__name", "name")
    troubled = instances.filter(unreachable=True) | instances.filter(health=Health.FAILURE)
    for instance in troubled[:MOST_SHOWN]:
        what = f"{instance} of project {instance.project} {instance.trouble}. {instance.status_message}"
        yield Check("hosts", False, f"{what.strip()} Repair {instance.hostname}, or delete the instance.")
    if (count := troubled.count()) > MOST_SHOWN:
        yield Check("hosts", False, f"And {count - MOST_SHOWN} more. The admin lists them.")
    elif not count:
        yield Check("hosts", True, f"In service: {instances.count()}. None is unreachable or unhealthy.")


def check_backends() -> Iterator[Check]:
    accounts = Account.objects.existing().order_by("project__name", "name")
    rows = accounts.values_list("project__name", "name", "stock__trouble", "audit__error")
    broken = [(project, name, offers or audit) for project, name, offers, audit in rows if offers or audit]
    for project, name, trouble in broken:
        way_out = f"Try `dstackd backend check --project {project} {name}`."
        yield Check("backends", False, f"{name} of project {project}: {trouble} {way_out}")
    if not broken:
        yield Check("backends", True, f"Configured: {len(rows)}. None failed its last survey or audit.")


def check_plugins() -> Iterator[Check]:
    names = ", ".join(policies_in_use()) or "none"
    yield Check("plugins", True, f"Loaded: {names}.")
    if settings.PLUGIN_URL:
        yield _check_plugin_service(settings.PLUGIN_URL)


def _check_plugin_service(url: str) -> Check:
    """It only connects: any request would be a proposal."""
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    try:
        socket.create_connection((parts.hostname, port), settings.PLUGIN_TIME_LIMIT.total_seconds()).close()
    except OSError as error:
        detail = f"cannot be reached: {error.strerror or error}. Nothing can be applied until it is started."
        return Check("plugins", False, f"The service at {parts.hostname} port {port} {detail}")
    return Check("plugins", True, f"The service at {parts.hostname} port {port} accepts connections.")
