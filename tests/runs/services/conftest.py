from datetime import timedelta

import pytest
from django.db.models.functions import Now

from fleets.link.observations import store_reports
from fleets.link.reports import Ended, Started
from fleets.traffic import record_requests
from runs.models import Job, Proxy, ReplicaUse, Run
from runs.reconciler import reconcile_run
from tests.support.passes import schedule_project


class Web:
    """The service `web`, with the test for its hosts, its prober and its proxies."""

    def __init__(self, api, estate):
        self.api, self.estate = api, estate

    def spec(self, command="v1", **fields):
        commands = {} if "groups" in fields else {"commands": [command]}
        return {"run_name": "web", "configuration": {"type": "service", "port": 8000, **commands, **fields}}

    def apply(self, command="v1", **fields):
        self.api.post("runs/apply", {"plan": {"run_spec": self.spec(command, **fields)}, "force": True})
        self.work()

    def serve(self, command="v1", **fields):
        self.apply(command, **fields)
        self.come_up()

    def get(self):
        return self.api.post("runs/get", {"run_name": "web"})

    def jobs(self):
        return (
            Job.objects.current().filter(run__name="web", run__deleted_at=None).select_related("allocation")
        )

    def state(self):
        """Of each live replica, by number: its deployment, and its status or that it is registered."""
        alive = self.jobs().filter(finished_at=None)
        return {
            job.replica_num: (job.deployment_num, "in" if job.registered_at else job.status) for job in alive
        }

    def work(self, **skipped):
        """Hosts obey every stop at once. Time that is skipped is no outage of the server."""
        Run.objects.exclude(due_at=None).filter(resume_at=None).update(
            due_at=self.estate.now + timedelta(**skipped)
        )
        self.estate.skip(**skipped)
        for _ in range(4):
            for run in Run.objects.unfinished():
                reconcile_run(run.id, now=self.estate.now)
            for job in self.jobs().filter(allocation__desired__in=["stop", "kill"], allocation__ending=""):
                self._report(job, Ended, ending="stopped", started=True, exit_status=143, message="")
            schedule_project(self.estate.project.id, now=self.estate.now)
        self.estate.settle()

    def start(self):
        for job in self.jobs().filter(status="provisioning").exclude(allocation=None):
            self._report(job, Started)
        self.work()

    def probe(self, num, *streaks):
        """Each is a number of successes in a row, or of failures if negative."""
        results = [{"successes": max(n, 0), "failures": max(-n, 0), "problem": "got 500."} for n in streaks]
        self.jobs().filter(replica_num=num).update(probe_results=results)
        self.work()

    def come_up(self):
        self.start()
        self.jobs().filter(status="running").update(
            probe_results=[{"successes": 1, "failures": 0, "problem": ""}]
        )
        self.work()

    def crash(self, num, exit_status=1):
        job = self.jobs().get(replica_num=num)
        self._report(job, Ended, ending="exited", started=True, exit_status=exit_status, message="")
        self.work()

    def use(self, num):
        proxy = Proxy.objects.create(seen_at=Now() + timedelta(hours=1))  # Alive, however long a test takes.
        return ReplicaUse.objects.create(proxy=proxy, job=self.jobs().get(replica_num=num))

    def load(self, requests, **skipped):
        later = self.estate.now + timedelta(**skipped)
        record_requests({Run.objects.get(name="web").id: requests}, now=later)
        self.work(**skipped)

    def _report(self, job, kind, **fields):
        store_reports([(job.allocation.instance_id, kind(id=job.id, **fields))], now=self.estate.now)


@pytest.fixture
def bare(api, estate):
    return Web(api, estate)


@pytest.fixture
def web(bare, estate):
    estate.add_host(blocks=4, docker=True)
    return bare
