import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from runs.models import Run
from tests.support.api import latest


def names(api, **filters):
    return [run["run_spec"]["run_name"] for run in api.post("/api/runs/list", filters)]


@pytest.mark.parametrize("ascending", [True, False])
def test_paging_loses_and_repeats_nothing_on_equal_times(api, ascending):
    ids = sorted((api.submit()["id"] for _ in range(7)), reverse=not ascending)
    Run.objects.update(submitted_at=timezone.now())

    seen, request = [], {"limit": 2, "ascending": ascending}
    while page := api.post("/api/runs/list", request):
        seen += [run["id"] for run in page]
        request |= {"prev_submitted_at": page[-1]["submitted_at"], "prev_run_id": page[-1]["id"]}
    assert seen == ids


def test_the_list_follows_its_filters(api, api_as, estate):
    api.submit(name="ended")
    estate.settle()
    api.post("/api/projects/create", {"project_name": "other"})
    api.using(project="other").submit(name="elsewhere")
    api_as("member", "user").submit(name="theirs")

    assert names(api) == ["theirs", "elsewhere", "ended"]
    assert names(api, project_name="main") == ["theirs", "ended"]
    assert names(api, only_active=True) == ["theirs", "elsewhere"]
    assert names(api, username="member") == ["theirs"]
    assert names(api, repo_id="another") == []


def test_another_projects_run_is_out_of_reach(api, api_as):
    run = api.submit(name="private")
    stranger = api_as("stranger")
    stranger.post("/api/projects/create", {"project_name": "own"})
    at_home = stranger.using(project="own")

    assert names(stranger) == names(stranger, project_name="main") == []
    stranger.refused("runs/get", {"id": run["id"]}, status=403)
    assert at_home.refused("runs/get", {"id": run["id"]}).code == "resource_not_exists"
    poll = {"run_name": "private", "job_submission_id": latest(run)["id"]}
    assert at_home.refused("logs/poll", poll).code == "resource_not_exists"
    at_home.stop(run, abort=True)
    assert api.get(run)["status"] == "submitted"


def test_fifty_runs_take_as_many_queries_as_one(api, estate):
    estate.add_host(blocks=8)

    def queries_with(count):
        for _ in range(count):
            api.submit()
        estate.settle()
        with CaptureQueriesContext(connection) as queries:
            names(api)
        return len(queries)

    assert queries_with(1) == queries_with(49) == 5


def test_cost_covers_every_submission_also_those_not_shown(api, estate):
    estate.add_host(price=8, blocks=4)
    run = api.submit(retry=True)
    for _ in range(2):
        estate.start(run)
        estate.skip(hours=1)
        estate.end(run, exit_status=1)
        estate.skip(minutes=10)
    estate.end(run)

    def listed(**options):
        (row,) = api.post("/api/runs/list", options)
        assert row["cost"] == pytest.approx(4, abs=0.01)
        return [
            [submission["submission_num"] for submission in job["job_submissions"]] for job in row["jobs"]
        ]

    assert listed() == [[0, 1, 2]]
    assert listed(job_submissions_limit=2) == [[1, 2]]
    assert listed(job_submissions_limit=0) == [[]]
    assert listed(include_jobs=False) == []
