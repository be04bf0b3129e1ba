from datetime import timedelta

import pytest

from dstackd.core.errors import Refused
from dstackd.core.models import Allowance
from dstackd.simulation.history import load_history
from dstackd.simulation.policies import POLICIES
from dstackd.simulation.replay import replay
from fleets.models import Fleet
from runs.decisions.standing import Owner, Rank

QUEUED = {"on_events": ["no-capacity"], "duration": "30d"}
WEEK = timedelta(days=7)


def run_for(estate, run, *, hours):
    estate.start(run)
    estate.skip(hours=hours)
    estate.end(run)


def test_finished_jobs_are_replayed_on_the_hosts_that_there_are_now(api, estate, project):
    estate.add_host(gpus=2)
    Allowance.objects.create(project=project, weight=3)
    first = api.submit(resources={"gpu": 2}, max_duration="4h", stop_duration="1m", priority=7)
    second = api.submit(resources={"gpu": 2}, retry=QUEUED, tags={"dstackd-preemptible": "true"})
    run_for(estate, first, hours=2)
    run_for(estate, second, hours=1)
    estate.add_host(gpus=2)
    estate.start(api.submit(resources={"gpu": 2}))

    workload = load_history(WEEK, now=estate.now)

    one, two = workload.submissions
    assert [round(it.duration / timedelta(hours=1)) for it in (one, two)] == [2, 1]
    assert (one.waiting.time_limit, one.stop_duration) == (timedelta(minutes=241), timedelta(minutes=1))
    assert (one.waiting.rank, two.waiting.rank) == (Rank(7), Rank(0, is_firm=False))
    assert (workload.units, sorted(workload.names.values())) == (4, ["main", "main/admin"])
    assert workload.limits[Owner(project.id)].weight == 3
    stints = replay(workload, POLICIES["backfill"])
    assert [it.started_at for it in stints] == [one.submitted_at, two.submitted_at]


def test_a_history_without_jobs_or_without_hosts_is_refused(api, estate):
    estate.add_host()
    run_for(estate, api.submit(), hours=1)
    with pytest.raises(Refused, match="No job of the last 7 days"):
        load_history(WEEK, now=estate.now + WEEK)
    Fleet.objects.update(status="terminating")
    with pytest.raises(Refused, match="have no host now"):
        load_history(WEEK, now=estate.now)
