"""A gateway's machine is the one instance of its fleet, which the loops of `fleets.cloud` launch and end.

Each function takes a gateway whose row its caller has locked.
"""

from datetime import datetime, timedelta

from dstackd.core.changes import Changes
from fleets.cloud.steps import add_cloud_instances
from fleets.decisions.requisitions import Requisition
from fleets.decisions.sizing import pause_before_top_up
from fleets.decisions.terminations import Termination
from fleets.instances import begin_termination
from fleets.models import Fleet, Instance
from fleets.models.gateways import Gateway
from fleets.statuses import GatewayStatus


def provide_machine(changes: Changes, gateway: Gateway, *, now: datetime) -> str:
    """For a gateway that has no instance in service. Return its status message."""
    fleet = Fleet.objects.locked().get(id=gateway.fleet_id)
    if fleet.instances.in_service().exists():
        return gateway.status_message
    last = fleet.instances.order_by("-created_at").first()
    why = (last.status_message or f"It ended as {last.termination_reason}.") if last else ""
    if gateway.status == GatewayStatus.PROVISIONING:
        changes.transition(gateway, GatewayStatus.FAILED, why=why)
        return why
    if last is None:
        changes.transition(gateway, GatewayStatus.PROVISIONING)
    if last is None or now >= _next_try_at(gateway, last):
        (instance,) = add_cloud_instances(changes, fleet, [(Requisition(), None)], now=now)
        changes.update(gateway, set_up_for=timedelta())
        changes.record("Gateway gets a machine", gateway, instance)
    return f"Its machine is lost, and is being replaced. {why}" if last else ""


def give_machine_back(
    changes: Changes, gateway: Gateway, reason: Termination, why: str = "", *, now: datetime
) -> None:
    for instance in Instance.objects.in_service().filter(fleet_id=gateway.fleet_id).locked():
        begin_termination(changes, instance, reason, why, now=now)


def _next_try_at(gateway: Gateway, last: Instance) -> datetime:
    """At once after one that served, and later and later after those that never did."""
    assert gateway.serving_id is not None
    instances = Instance.objects.filter(fleet_id=gateway.fleet_id)
    served_at = instances.filter(id=gateway.serving_id).values("created_at")
    failures = instances.filter(created_at__gt=served_at).count()
    return last.created_at + (pause_before_top_up(failures - 1) if failures else timedelta())
