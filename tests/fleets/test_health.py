import pytest


def test_a_sick_host_keeps_its_jobs_and_gets_no_more_until_it_recovers(api, estate):
    host = estate.add_host(blocks=2, gpus=2)
    running = api.submit()
    estate.start(running)

    estate.answer(host, gpus=2, health="failure", problems=["GPU 1 has uncorrected errors"])
    waiting = api.submit(retry=True)
    estate.settle()
    assert "unhealthy: GPU 1 has uncorrected errors" in api.get(waiting)["status_message"]
    checks = api.post("instances/get_instance_health_checks", {"fleet_name": "rack", "instance_num": 0})
    assert checks["health_checks"][0]["events"][0]["message"] == "GPU 1 has uncorrected errors"

    estate.answer(host, gpus=2, health="warning", problems=["GPU 1 is hot"])
    estate.settle()
    assert [api.get(run)["status"] for run in (running, waiting)] == ["running", "provisioning"]


def test_gpus_that_change_under_a_job_are_given_out_again_only_once_the_host_is_idle(api, estate):
    host = estate.add_host(blocks=None, gpus=2)
    running = api.submit(resources={"gpu": 1})
    estate.start(running)

    estate.answer(host, gpus=3)
    waiting = api.submit(resources={"gpu": "1.."}, retry=True)
    estate.settle()
    assert "its GPUs have changed" in api.get(waiting)["status_message"]

    estate.end(running)
    assert api.get(waiting)["status"] == "provisioning"
    assert api.post("/api/instances/list")[0]["total_blocks"] == 3


LOSSES = {
    "3 of the 4 GPUs that it had": {"gpus": 3, "runs_containers": True},
    "6 GPUs cannot be split into 4": {"gpus": 6, "runs_containers": True},
    "Docker engine does not answer": {"gpus": 4, "runs_containers": False},
}


@pytest.mark.parametrize(("words", "facts"), LOSSES.items(), ids=LOSSES)
def test_a_host_that_comes_back_changed_gets_no_jobs_however_often_it_reconnects(api, estate, words, facts):
    host = estate.add_host(blocks=4, gpus=4, docker=True)

    for _ in range(2):
        estate.answer(host, **facts)
    waiting = api.submit(retry=True)
    estate.settle()

    [row] = api.post("/api/instances/list")
    assert (row["health_status"], api.get(waiting)["status"]) == ("failure", "submitted")
    assert words in row["region"]
