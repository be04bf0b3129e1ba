import json
import re
from pathlib import Path

import backends.aws
from tests.backends.aws.support import REGION, ZONE, add_vpc, calls, launch, make_backend

DOCS = Path(__file__).parents[3] / "docs" / "aws.md"
POLICY = json.loads(re.search(r"```json\n(.*?)```", DOCS.read_text(), re.DOTALL)[1])
ALLOWED = {action for statement in POLICY["Statement"] for action in statement["Action"]}
# AWS checks these on behalf of other calls.
IMPLIED = {"ec2:CreateTags", "iam:PassRole", "iam:CreateServiceLinkedRole"}
IMPLIED |= {"elasticloadbalancing:AddTags", "ec2:DescribeAccountAttributes", "ec2:DescribeInternetGateways"}
# These services have no dry runs.
UNTRIED = {it for it in ALLOWED if it.startswith(("acm:", "elasticloadbalancing:"))}
UNTRIED -= {"elasticloadbalancing:DescribeLoadBalancers"}


def actions_in(paths):
    source = "".join(path.read_text() for path in paths)
    return set(re.findall(r'"([a-z0-9]+:[A-Z][A-Za-z]+)"', source)) - {"sts:GetCallerIdentity", "tag:Name"}


def problems(backend):
    return {it.subject: it.message for it in backend.diagnose() if not it.is_ok}


def test_the_documented_policy_has_the_actions_that_the_code_calls_and_no_more():
    sources = Path(backends.aws.__file__).parent.glob("*.py")
    assert actions_in(it for it in sources if it.name != "diagnosis.py") | IMPLIED == ALLOWED


def test_the_diagnosis_tries_every_action_of_the_policy_and_creates_nothing(cloud):
    cloud.allowed, cloud.instance_profiles = ALLOWED, {"trainer"}
    backend = make_backend(cloud, iam_instance_profile="trainer", tags={"team": "ml"})
    assert problems(backend) == {}
    assert {call.action for call in cloud.received} == ALLOWED - IMPLIED - UNTRIED | {"sts:GetCallerIdentity"}
    assert all(
        it.params.get("DryRun") or it.operation.startswith(("Describe", "Get")) for it in cloud.received
    )
    launch(backend)
    assert len(calls(cloud, "CreateSecurityGroup")) == 2


def test_the_diagnosis_names_each_thing_that_is_missing(cloud):
    cloud.instance_profiles = {"trainer"}
    cloud.denied = {"ec2:DetachVolume", "iam:PassRole", "servicequotas:GetServiceQuota"}
    cloud.images[REGION] = {key: it for key, it in cloud.images[REGION].items() if "GPU" not in it["Name"]}
    found = problems(make_backend(cloud, iam_instance_profile="trainer"))
    assert found.keys() == {f"{REGION} GPU image", f"{REGION} launch", f"{REGION} permissions"}
    assert "ec2:DetachVolume" in found[f"{REGION} permissions"]
    assert "Deep Learning Base" in found[f"{REGION} GPU image"]

    vpc_id, _ = add_vpc(cloud, {ZONE: None})
    assert "internet gateway" in problems(make_backend(cloud, vpc_ids={REGION: vpc_id}))[f"{REGION} network"]
    assert problems(make_backend(cloud, regions=["af-south-1"])).keys() == {"regions"}
