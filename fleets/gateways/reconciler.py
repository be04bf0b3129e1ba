"""The gateway loop: its machine, its load balancer, and a plan for its keeper at every pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from uuid import UUID

from django.conf import settings
from django.db.models import QuerySet

from backends.calls import calling
from backends.capabilities import BalancerOrder, Balancers
from backends.errors import BackendError, OutOfTurn
from dstackd.core.alarms import nudge_at
from dstackd.core.changes import Changes, Conflict, atomic_changes
from dstackd.core.nudges import Task
from dstackd.core.prepared import prepared
from dstackd.core.text import storable
from fleets.decisions.silence import decide_silence
from fleets.decisions.terminations import Termination
from fleets.gateways.calls import FIRST_CALL_SECONDS, call_keeper
from fleets.gateways.machines import give_machine_back, provide_machine
from fleets.gateways.observations import note_machine_lost, store_report
from fleets.gateways.plans import load_intent
from fleets.link.channel import HostError
from fleets.models import Fleet, Instance
from fleets.models.gateways import Gateway
from fleets.specs.gateway import AcmCertificate
from fleets.statuses import READY_STATUSES, FleetStatus, GatewayStatus

SOON = timedelta(seconds=0.5)  # While a replica joins or leaves.
INTERVAL = timedelta(seconds=2)  # What a request waits to wake its service, and a token to lose its worth.
LONGEST_GAP = 2 * timedelta(seconds=FIRST_CALL_SECONDS)  # Between two passes, with the server up.


@prepared
def due_gateway_ids(now: datetime) -> QuerySet[Gateway, UUID]:
    return Gateway.objects.filter(due_at__lte=now).values_list("id", flat=True)


def reconcile_gateway(gateway_id: UUID, *, now: datetime) -> None:
    gateway = Gateway.objects.existing().filter(id=gateway_id).select_related("project", "account").first()
    if gateway is None:
        return
    pause = _Pass(gateway, now).take()
    due_at = None if pause is None else now + pause
    # If it has changed meanwhile, as by being deleted, it stays due.
    Gateway.objects.filter(id=gateway_id, version=gateway.version).update(due_at=due_at, checked_at=now)
    if due_at is not None:
        nudge_at(Task.PROCESS_GATEWAY, gateway_id, due_at)


class _Pass:
    def __init__(self, gateway: Gateway, now: datetime) -> None:
        self.gateway, self.now = gateway, now
        self.gap = decide_silence(
            timedelta(), checked_at=gateway.checked_at, now=now, longest_gap=LONGEST_GAP
        )
        self.instances = Instance.objects.filter(fleet_id=gateway.fleet_id)

    def take(self) -> timedelta | None:
        """Return how long to wait before the next, or None if there is nothing to wait for."""
        gateway = self.gateway
        if gateway.is_deleting or gateway.status == GatewayStatus.FAILED:
            return self._dismantle()
        instance = self.instances.in_service().first()
        if instance is None:
            note_machine_lost(gateway)
            with self._writing() as changes:
                self._say(changes, provide_machine(changes, gateway, now=self.now))
        elif instance.status in READY_STATUSES:
            return self._serve(instance)
        return SOON if gateway.status == GatewayStatus.PROVISIONING else INTERVAL

    def _serve(self, instance: Instance) -> timedelta:
        gateway = self.gateway
        intent, is_ready = load_intent(gateway), False
        try:
            report = call_keeper(gateway.id, instance, intent.plan)
        except HostError as error:
            problems = [str(error)]
        else:
            if report["generation"] != intent.plan["generation"]:
                # Another pass has overtaken this one, or the database is from a backup.
                behind = Gateway.objects.filter(id=gateway.id, generation__lt=report["generation"])
                behind.update(generation=report["generation"])
                return SOON
            store_report(gateway, intent, report, gap=self.gap, now=self.now)
            is_ready = report["is_ready"]
            problems = [*report["problems"], *filter(None, (site.problem for site in intent.sites))]
        if gateway.serving_id != instance.id:
            self._follow_set_up(instance, problems, is_ready=is_ready)
            return INTERVAL if problems or gateway.is_balanced else SOON
        if not gateway.is_balanced and instance.hostname != gateway.address:  # It was stopped and started.
            with self._writing() as changes:
                self._note_address(changes, instance.hostname)
        if self._describe(problems) != gateway.status_message:
            with self._writing() as changes:
                self._say(changes, self._describe(problems))
        is_moving = any(not it.problem and not (it.is_wanted and it.is_serving) for it in intent.upstreams)
        return SOON if is_moving else INTERVAL

    def _follow_set_up(self, instance: Instance, problems: list[str], *, is_ready: bool) -> None:
        gateway, address = self.gateway, None
        try:
            address = self._provide_balancer(instance) if gateway.is_balanced else instance.hostname
        except OutOfTurn:
            pass
        except BackendError as error:
            problems = [*problems, f"Its load balancer is not ready. {error}"]
        with self._writing() as changes:
            changes.update(gateway, set_up_for=gateway.set_up_for + self.gap)
            if is_ready and address:
                changes.update(gateway, serving_id=instance.id)
                self._note_address(changes, address)
                if gateway.status == GatewayStatus.PROVISIONING:
                    changes.transition(gateway, GatewayStatus.RUNNING, why=f"at {address}")
            elif gateway.set_up_for >= settings.BOOT_TIME_LIMIT:
                seconds = gateway.set_up_for.total_seconds()
                why = " ".join([f"It was not set up within {seconds:.0f} s.", *problems])
                give_machine_back(changes, gateway, Termination.ERROR, why, now=self.now)
            self._say(changes, self._describe(problems))

    def _provide_balancer(self, instance: Instance) -> str | None:
        gateway, wanted = self.gateway, self.gateway.configuration
        assert isinstance(wanted.certificate, AcmCertificate)
        order = BalancerOrder(
            gateway.id, gateway.region, wanted.certificate.arn, wanted.public_ip, wanted.tags or {}
        )
        if (launch := instance.launches.open().first()) is None:
            return None
        with calling(gateway.account) as backend:
            assert isinstance(backend, Balancers)
            return backend.provide_balancer(order, launch.ticket)

    def _dismantle(self) -> timedelta | None:
        """Its machine is on its way out already."""
        gateway = self.gateway
        note_machine_lost(gateway)
        try:
            if not self._delete_balancer() or self.instances.existing().exists():
                return INTERVAL if gateway.is_balanced else SOON
        except BackendError as error:
            if gateway.is_deleting:  # Otherwise the reason for its failure matters more.
                with self._writing() as changes:
                    self._say(changes, f"Its load balancer is not deleted yet. {error}")
            return 5 * INTERVAL
        if gateway.is_deleting:
            with self._writing() as changes:
                fleet = Fleet.objects.locked().get(id=gateway.fleet_id)
                changes.transition(fleet, FleetStatus.TERMINATING)
                changes.transition(fleet, FleetStatus.TERMINATED)
                changes.update(gateway, deleted_at=self.now, status_message="")
                changes.record("Gateway deleted", gateway)
        return None

    def _delete_balancer(self) -> bool:
        gateway = self.gateway
        if not gateway.is_balanced:
            return True
        with calling(gateway.account) as backend:
            assert isinstance(backend, Balancers)
            return backend.delete_balancer(gateway.region, gateway.id)

    def _note_address(self, changes: Changes, address: str) -> None:
        if address != self.gateway.address:
            changes.update(self.gateway, address=address, former_address=self.gateway.address)

    def _describe(self, problems: list[str]) -> str:
        old, new = self.gateway.former_address, self.gateway.address
        moved = [f"Its address has changed from {old} to {new}. Point its domain there."] if old else []
        return storable(" ".join([*moved, *dict.fromkeys(problems)]))

    def _say(self, changes: Changes, message: str) -> None:
        if (message := storable(message)) != self.gateway.status_message:
            changes.update(self.gateway, status_message=message)
            if self.gateway.status != GatewayStatus.FAILED:  # That step has said it.
                changes.record(message or "Gateway has no problem any more", self.gateway)

    @contextmanager
    def _writing(self) -> Iterator[Changes]:
        with atomic_changes() as changes:
            as_loaded = Gateway.objects.filter(id=self.gateway.id, version=self.gateway.version)
            if not as_loaded.locked().values_list("id"):
                raise Conflict(f"gateway {self.gateway.id}")
            yield changes
