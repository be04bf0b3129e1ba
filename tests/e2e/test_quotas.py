from tests.support.clients import Client, version_for
from tests.support.cloud_estate import cloud_fleet


def test_the_client_is_told_of_quotas_and_budgets(deploy, tmp_path):
    server = deploy("embedded")
    client = Client(version_for(server), tmp_path).sign_in(server.url, server.api.token)
    server.api.post("allowances/set", {"max_gpus": {"H100": 8}, "monthly_budget": 0})

    refusal = client.apply({"commands": ["true"], "nodes": 2, "resources": {"gpu": "H100:8"}}, status=1)
    server.api.post("fleets/apply", {"plan": {"spec": cloud_fleet(nodes=2)}})

    assert "it needs 16 GPUs on 2 nodes, and `max_gpus.h100` of project main is 8" in refusal
    assert "Not launching 2 instances: the monthly budget of project main" in client.cli("event")
