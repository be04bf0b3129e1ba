"""A large estate's work. What runs is real; what waits or has finished is a real run, copied in SQL."""

from tests.bench import load
from tests.bench.console import copy, made_id
from tests.support.api import task
from tests.support.fleets import SMALL

ENDLESS = "sleep infinity"


class Crowd:
    def __init__(self, server, postgres, fleet):
        self._api, self._fleet = server.api, fleet
        self._postgres, self._url = postgres, server.environment["DSTACKD_DATABASE_URL"]

    def count(self, rows):
        return self.query(f"SELECT count(*) FROM {rows}")[0][0]

    def query(self, statement):
        return self._postgres.query(statement, url=self._url)

    def add_finished(self, count):
        self._api.stop(run := self._api.wait(self._fleet.submit(ENDLESS, name="old"), "running"))
        self._api.wait(run)
        job, job_id = "name = 'old-0-0'", made_id("old-job")
        then = dict.fromkeys(("submitted_at", "finished_at"), "now() - interval '1 day' - n * interval '1 s'")
        self.query(copy("runs_run", "name = 'old'", count, id=made_id("old"), name="'old-' || n", **then))
        self.query(copy("fleets_allocation", f"id = (SELECT id FROM runs_job WHERE {job})", count, id=job_id))
        ids = {"id": job_id, "run_id": made_id("old"), "allocation_id": job_id}
        self.query(copy("runs_job", job, count, placed_at=then["submitted_at"], **ids, **then))
        self.query("VACUUM ANALYZE")

    def add_running(self, count):
        spec = task(ENDLESS, max_duration="30d", fleets=[self._fleet.name], resources=SMALL)
        self._api.post("parameter_sweeps/submit", {"name": "load", "run_spec": spec, "envs": [{}] * count})
        running = "runs_run WHERE status = 'running' AND parameter_sweep_id IS NOT NULL"
        assert any(self.count(running) == count for _ in load.ticks(1200, shortest=1))

    def add_waiting(self, count, *commands):
        """For the full fleet, in four lanes."""
        self._fleet.submit(*commands, name="queued", retry={"duration": "1d"})
        run = {"id": made_id("run"), "name": "'wait-' || n", "triggered_at": "now() + n * interval '1 ms'"}
        job = {"id": made_id("job"), "run_id": made_id("run"), "turn": "(found.old).turn + n"}
        job |= {"time_limit": "(n % 4 + 1) * interval '1 h'", "lane": "n % 4"}
        self.query(copy("runs_run", "name = 'queued'", count - 1, **run))
        self.query(copy("runs_job", "name = 'queued-0-0'", count - 1, **job))
        self.query("ANALYZE runs_run, runs_job")
