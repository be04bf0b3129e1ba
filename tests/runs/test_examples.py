import yaml

from tests.support.clients import REPOSITORY


def test_the_small_model_is_placed_on_a_small_host_without_containers(api, estate):
    estate.add_host("local", cpus=2, memory_gb=4, disk_gb=10)
    configuration = yaml.safe_load((REPOSITORY / "examples/small-model/.dstack.yml").read_text())
    spec = {"run_name": configuration["name"], "configuration": configuration}

    run = api.post("runs/apply", {"plan": {"run_spec": spec}, "force": False})
    estate.start(run)

    run = api.get(run)
    assert (run["status"], run["service"]["model"]["name"]) == ("running", configuration["model"])
    assert [probe["url"] for probe in run["jobs"][0]["job_spec"]["probes"]] == ["/v1/chat/completions"]
