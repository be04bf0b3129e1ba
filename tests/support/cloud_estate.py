"""An `Estate` with a stand-in cloud. The loops make real calls to it; the test plays the agents."""

from datetime import timedelta

from fleets.cloud.machines import due_machine_ids, reconcile_machine
from fleets.cloud.placement_groups import due_group_ids, reconcile_placement_group
from fleets.fleet_reconciler import reconcile_fleet
from fleets.models import Instance
from fleets.volumes.reconciler import due_volume_ids, reconcile_volume
from runs.reconciler import reconcile_run
from tests.support.clouds import connect
from tests.support.estate import Estate


def cloud_fleet(name="pool", nodes="0..", **fields):
    return {"configuration": {"type": "fleet", "name": name, "nodes": nodes, **fields}, "profile": {}}


class CloudEstate(Estate):
    def __init__(self, project, api, cloud):
        super().__init__(project)
        self.api, self.cloud = api, cloud
        self.account = connect(api, cloud)

    def apply(self, name="pool", nodes="0..", **fields):
        return self.api.post(
            "fleets/apply", {"plan": {"spec": cloud_fleet(name, nodes, **fields)}, "force": True}
        )

    def statuses(self, fleet="pool"):
        """As `dstack fleet` lists them."""
        return [row["status"] for row in self.api.post("fleets/get", {"name": fleet})["instances"]]

    def instances(self):
        return list(Instance.objects.filter(project=self.project).order_by("created_at", "number"))

    def work(self, *, seconds=0, every=10):
        """Let the loops take every step that is due, now and then while that time passes."""
        self._take_turns()
        for _ in range(seconds // every):
            self._skipped += timedelta(seconds=every)
            self._take_turns()

    def boot(self):
        """Launch what is pending, and have the agent of each new machine answer."""
        self.work()
        for instance in Instance.objects.filter(status="provisioning"):
            hardware, is_host = instance.offer.hardware, not instance.offer.is_container
            self.answer(instance, cpus=hardware.cpus, gpus=len(hardware.gpus), runs_containers=is_host)
        self.work()

    def jump(self, **duration):
        """As if the server had been down meanwhile."""
        self.skip_quietly(**duration)
        self.work()

    def skip_quietly(self, **duration):
        self._skipped += timedelta(**duration)

    def _take_turns(self):
        before = None
        while before != (before := self._state()):
            self.settle()
            if Instance.objects.filter(status="pending", launches__machine_id__gt="").exists():
                self._skipped += timedelta(seconds=0.6)  # To the first look at a new machine.
            for instance_id in due_machine_ids(self.now):
                reconcile_machine(instance_id, now=self.now)
            for fleet_id in self.project.fleets.existing().values_list("id", flat=True):
                reconcile_fleet(fleet_id, now=self.now)
            for group_id in due_group_ids(self.now):
                reconcile_placement_group(group_id, now=self.now)
            for volume_id in due_volume_ids(self.now):
                reconcile_volume(volume_id, now=self.now)
            for run_id in set(Instance.objects.exclude(held_for=None).values_list("held_for", flat=True)):
                reconcile_run(run_id, now=self.now)
        self.settle()

    def _state(self):
        return list(Instance.objects.order_by("id", "launches").values_list("status", "held_for", "launches"))
