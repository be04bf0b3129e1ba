"""Refuses a webhook that could never be sent anything."""

from collections.abc import Sequence
from datetime import timedelta

from django.conf import settings

from dstackd.core.errors import Refused
from dstackd.core.models import TargetKind
from dstackd.core.outbound import Endpoint, NoAnswer, look_up
from dstackd.core.text import quoted
from dstackd.webhooks.addresses import permitted_among
from fleets.statuses import FleetStatus, GatewayStatus, InstanceStatus, VolumeStatus
from runs.statuses import JobStatus, RunStatus

MAX_URL_LENGTH = 2000
LOOK_UP_LIMIT = timedelta(seconds=3)

_STATUSES_BY_KIND: dict[str, Sequence[str]] = {
    TargetKind.RUN: list(RunStatus),
    TargetKind.JOB: list(JobStatus),
    TargetKind.FLEET: list(FleetStatus),
    TargetKind.INSTANCE: list(InstanceStatus),
    TargetKind.VOLUME: list(VolumeStatus),
    TargetKind.GATEWAY: list(GatewayStatus),
}


def statuses_of(kinds: Sequence[str]) -> list[str]:
    """With no kinds, those of all."""
    return sorted({str(it) for kind in kinds or _STATUSES_BY_KIND for it in _STATUSES_BY_KIND.get(kind, ())})


def admit_url(url: str) -> str:
    """It asks the resolver: hold no transaction. Each attempt checks the address again."""
    url = url.strip()
    try:
        if len(url) > MAX_URL_LENGTH:
            raise ValueError(f"is over the limit of {MAX_URL_LENGTH} characters")
        permitted_among(look_up(Endpoint.parse(url).host, LOOK_UP_LIMIT), settings.WEBHOOK_NETWORKS)
    except ValueError as error:
        raise Refused(f"The webhook's `url` {error}.") from None
    except NoAnswer as error:
        raise Refused(f"The webhook's `url` cannot be used: {error}.") from None
    return url


def admit_filters(
    kinds: Sequence[str], statuses: Sequence[str], *, has_project: bool
) -> dict[str, list[str]]:
    kinds = _among("kinds", kinds, [it for it in TargetKind.values if not (has_project and it == "user")])
    return {"kinds": kinds, "statuses": _among("statuses", statuses, statuses_of(kinds))}


def _among(field: str, given: Sequence[str], known: Sequence[str]) -> list[str]:
    wanted = sorted({word.strip().lower() for word in given})
    for word in wanted:
        if word not in known:
            way_out = f"Use {quoted(known)}" if known else "These `kinds` have no status, so remove it"
            raise Refused(f"No event of this webhook can match '{word[:40]}' in `{field}`. {way_out}.")
    return wanted
