"""A project's machines and loops inside the test's process, with the test for a clock and for the hosts."""

import json
import zlib
from dataclasses import asdict, replace
from datetime import timedelta

from django.utils import timezone

from backends.offers import Gpu, Hardware
from backends.resources import CpuArch, GpuVendor
from dstackd.core.changes import atomic_changes
from dstackd.core.encryption import decrypt
from fleets.contact import note_contact
from fleets.fleet_reconciler import due_fleet_ids, reconcile_fleet
from fleets.instance_reconciler import due_instance_ids, reconcile_instance
from fleets.instances import add_instances, finish_termination
from fleets.link.observations import store_reports
from fleets.link.reports import Ended, HostFacts, Output, Started
from fleets.models import Allocation, Fleet, Instance
from runs.models import Job, Run
from runs.parameter_sweeps.reconciler import due_parameter_sweep_ids, reconcile_parameter_sweep
from runs.queue import waiting_project_ids
from runs.reconciler import due_run_ids, reconcile_run
from tests.support.passes import schedule_project

H100 = Gpu(GpuVendor.NVIDIA, "H100", 80 * 1024, (9, 0))
BARE_FLEET = {"configuration": {}, "profile": {}}


def hardware(*, cpus=16, memory_gb=128, disk_gb=500, gpus=0):
    return Hardware(cpus, memory_gb * 1024, disk_gb * 1024, (H100,) * gpus, CpuArch.X86)


def facts(*, cpus=16, memory_gb=128, disk_gb=500, gpus=0, **told):
    usual = {"gpu_driver": None, "boot_id": "boot", "addresses": ["10.0.0.1"], "runs_containers": False}
    sizes = asdict(hardware(cpus=cpus, memory_gb=memory_gb, disk_gb=disk_gb, gpus=gpus))
    return HostFacts(**sizes | usual | {"health": "healthy", "problems": []} | told)


def _statuses():
    jobs = Job.objects.order_by("id").values_list("status")
    return list(jobs), list(Run.objects.order_by("id").values_list("status", "held_for", "is_awaited"))


class Estate:
    def __init__(self, project):
        self.project = project
        self._skipped = timedelta()
        self._sent = {}  # Workloads, which are erased as they start.

    @property
    def now(self):
        return timezone.now() + self._skipped

    def add_host(
        self, fleet="rack", *, blocks=1, price=0.0, spot=False, cluster=False, docker=False, **sizes
    ):
        defaults = {"kind": "local" if fleet == "local" else "ssh", "spec": BARE_FLEET, "is_cluster": cluster}
        row, _ = Fleet.objects.get_or_create(project=self.project, name=fleet, defaults=defaults)
        with atomic_changes() as changes:
            (instance,) = add_instances(
                changes, row, [{"hostname": f"{fleet}.test", "requested_blocks": blocks}]
            )
            note_contact(changes, instance, facts(**sizes, runs_containers=docker), {}, now=self.now)
            offer = replace(instance.offer, price=price, spot=spot)
            changes.update(instance, offer_data=Instance.dump_offer(offer))
        return instance

    def answer(self, instance, host_keys=None, **told):
        """The host's agent tells of itself. Return whether the host is usable."""
        with atomic_changes() as changes:
            row = Instance.objects.locked().get(id=instance.id)
            return note_contact(changes, row, facts(**told), host_keys or {}, now=self.now)

    def let_hosts_leave(self):
        """The agent of each terminating instance confirms its clean-up."""
        with atomic_changes() as changes:
            for instance in Instance.objects.filter(status="terminating").locked():
                finish_termination(changes, instance, is_clean=True, now=self.now)
        self.sweep_machines()

    def sweep_machines(self, *, times=1, every=5):
        for _ in range(times):
            self._skipped += timedelta(seconds=every)
            for instance_id in due_instance_ids(self.now):
                reconcile_instance(instance_id, now=self.now)
            for fleet_id in due_fleet_ids(self.now):
                reconcile_fleet(fleet_id, now=self.now)
        self.settle()

    def settle(self):
        """Do what the sweeps would, until they find nothing new. No nudge is ever delivered here."""
        before = None
        while before != (before := _statuses()):
            for sweep_id in due_parameter_sweep_ids(self.now):
                reconcile_parameter_sweep(sweep_id, now=self.now)
            for project_id in waiting_project_ids():
                schedule_project(project_id, now=self.now)
            for run_id in due_run_ids(self.now):
                reconcile_run(run_id, now=self.now)

    def skip(self, **duration):
        self._skipped += timedelta(**duration)
        self.settle()

    def allocation(self, run, job=0):
        return Allocation.objects.get(job__run_id=run["id"], job__job_num=job, job__superseded=False)

    def workload(self, run, job=0):
        allocation = self.allocation(run, job)
        return json.loads(decrypt(allocation.encrypted_workload or self._sent[allocation.id]))

    def start(self, run, job=0):
        self.settle()
        self.report(run, job, Started)
        self.settle()

    def end(self, run, job=0, *, exit_status=0, ending="exited", message=""):
        self.settle()
        self.report(run, job, Ended, ending=ending, started=True, exit_status=exit_status, message=message)
        self.settle()

    def print(self, run, data, *, offset=None):
        offset = self.allocation(run).output_size if offset is None else offset
        return self.report(run, 0, Output, offset=offset, size=len(data), payload=zlib.compress(data))

    def report(self, run, job, kind, **fields):
        allocation = self.allocation(run, job)
        self._sent.setdefault(allocation.id, allocation.encrypted_workload)
        return store_reports([(allocation.instance_id, kind(id=allocation.id, **fields))], now=self.now)
