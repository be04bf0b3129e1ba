import subprocess

import pytest

from runs.attach.presence import note_attached
from tests.support.api import latest


@pytest.fixture(autouse=True)
def host(estate):
    return estate.add_host()


def apply(api, **fields):
    spec = {"run_name": "desk", "configuration": {"type": "dev-environment", **fields}}
    return api.post("runs/apply", {"plan": {"run_spec": spec}, "force": True})


def live_through(estate, minutes):
    for _ in range(minutes):
        estate.skip(minutes=1)


def reason(api, run):
    return latest(api.get(run))["termination_reason"]


LINKS = {
    "vscode": "vscode://vscode-remote/ssh-remote+desk/work",
    "cursor": "cursor://vscode-remote/ssh-remote+desk/work",
    "windsurf": "windsurf://vscode-remote/ssh-remote+desk/work",
    "zed": "zed://ssh/desk/work",
    None: None,
}


@pytest.mark.parametrize(("ide", "link"), LINKS.items())
def test_it_gets_ready_then_prints_its_link_and_waits(api, estate, ide, link):
    run = apply(api, ide=ide, setup=["echo first"], init=["echo second", "sleep() { exit 9; }"])
    estate.settle()
    variables = {"DSTACK_RUN_NAME": "desk", "DSTACK_WORKING_DIR": "/work"}

    process = subprocess.run(estate.workload(run)["argv"], env=variables, capture_output=True, text=True)

    assert (process.returncode, process.stdout.split()[:2]) == (9, ["first", "second"])
    assert [word for word in process.stdout.split() if "://" in word] == ([link] if link else [])
    assert process.stdout.endswith("ssh desk\n")


def test_inactivity_is_counted_from_the_last_connection(api, estate):
    estate.start(run := apply(api, inactivity_duration="5m", retry=True))
    live_through(estate, 4)
    note_attached([latest(run)["id"]], now=estate.now)
    live_through(estate, 5)
    assert reason(api, run) is None

    live_through(estate, 1)
    assert reason(api, run) == "inactivity_duration_exceeded"

    estate.end(run, ending="stopped")
    assert (api.get(run)["status"], latest(api.get(run))["status"]) == ("failed", "terminated")


def test_the_duration_changes_in_place(api, estate):
    estate.start(run := apply(api, inactivity_duration="2m"))
    apply(api, inactivity_duration="off")
    estate.settle()
    live_through(estate, 3)
    assert (reason(api, run), latest(api.get(run))["inactivity_secs"]) == (None, None)

    apply(api, inactivity_duration="4m")
    estate.settle()
    live_through(estate, 2)
    assert reason(api, run) == "inactivity_duration_exceeded"


def test_the_count_starts_again_after_the_server_was_down(api, estate):
    estate.start(run := apply(api, inactivity_duration="5m"))

    estate.skip(hours=1)
    live_through(estate, 4)
    assert reason(api, run) is None

    live_through(estate, 2)
    assert reason(api, run) == "inactivity_duration_exceeded"
