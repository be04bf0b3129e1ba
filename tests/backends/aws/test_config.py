import pytest
from pydantic import ValidationError

from backends.aws.config import AwsConfig
from backends.errors import Fatal, NotAllowed
from backends.protocol import SERVER_TAG
from tests.backends.aws.support import (
    OTHER_REGION,
    OTHER_ZONE,
    REGION,
    ROWS,
    ZONE,
    add_vpc,
    make_backend,
)

KEYS = {"type": "access_key", "access_key": "AKIAEXAMPLE", "secret_key": "hunter2"}
EVERY_FIELD = {
    "type": "aws",
    "creds": KEYS,
    "regions": ["us-east-1", "us-gov-west-1", "eusc-de-east-1"],
    "vpc_name": None,
    "vpc_ids": {"us-east-1": "vpc-0a1b"},
    "default_vpcs": True,
    "public_ips": False,
    "iam_instance_profile": "trainer",
    "tags": {"team": "vision"},
    "os_images": {"cpu": None, "nvidia": {"name": "gpu-*", "owner": "123456789012", "user": "admin"}},
    "experimental_instance_types": ["m7g.large"],
}


def test_every_field_is_stored_and_read_back_and_no_key_is_shown():
    config = AwsConfig.model_validate(EVERY_FIELD)
    assert config.model_dump(mode="json") == EVERY_FIELD
    assert "hunter2" not in repr(config)
    assert not config.uses_server_identity
    assert AwsConfig.model_validate({"creds": {"type": "default"}}).uses_server_identity


def test_values_are_taken_as_people_paste_them():
    pasted = {
        "regions": ["US-East-1 "],
        "creds": KEYS | {"secret_key": "hunter2\r\n"},
        "tags": {"cost": 42},
        "os_images": {"cpu": {"name": "base", "user": "admin", "owner": 123456789012}},
    }
    config = AwsConfig.model_validate(pasted)
    assert (config.regions, config.creds.secret_key, config.tags) == (
        ["us-east-1"],
        "hunter2",
        {"cost": "42"},
    )
    assert config.os_images.cpu.owner == "123456789012"


BAD_FIELDS = {
    "a host for a region": ({"regions": ["localhost/us-east-1"]}, "not the name of an AWS region"),
    "a zone for a region": ({"vpc_ids": {"us-east-1a": "vpc-1"}}, "'us-east-1a' is not the name"),
    "no region": ({"regions": []}, "`regions` is empty"),
    "two ways to name a VPC": ({"vpc_name": "ml"}, "`vpc_name` cannot be used with `vpc_ids`"),
    "no VPC": ({"vpc_ids": None, "default_vpcs": False}, "leaves no VPC"),
    "no image": ({"os_images": {}}, "names no image"),
    "a broken key": ({"creds": KEYS | {"secret_key": "hunter2\nmore"}}, "characters that no key has"),
    "a missing key": ({"creds": {"type": "access_key", "secret_key": "hunter2"}}, "access_key"),
}


@pytest.mark.parametrize(("fields", "cause"), BAD_FIELDS.values(), ids=BAD_FIELDS.keys())
def test_a_bad_field_names_the_cause(fields, cause):
    with pytest.raises(ValidationError, match=cause) as refusal:
        AwsConfig.model_validate(EVERY_FIELD | fields)
    assert "hunter2" not in str(refusal.value)


def test_tags_that_aws_forbids_name_the_cause(cloud):
    backend = make_backend(cloud, tags={"team": "vision"})
    backend.check_tags({"k" * 127: "v" * 256, "größe": "a b_.:/=+-@", "empty": ""})
    backend.check_tags({f"key{number}": "" for number in range(46)})
    for tags, cause in (
        ({"AWS:x": ""}, "AWS's own"),
        ({"k" * 128: ""}, "1 to 127"),
        ({"": "x"}, "1 to 127"),
        ({"note": "v" * 257}, "'note'.*at most 256"),
        ({"note": "a,b"}, "'note'.*only letters"),
        ({"note": "a\n"}, "only letters"),
        ({SERVER_TAG: "x"}, "the server's own"),
        ({f"key{number}": "" for number in range(47)}, "allows 50 tags"),
    ):
        with pytest.raises(Fatal, match=cause):
            backend.check_tags(tags)


def test_the_check_finds_all_that_the_configuration_names(cloud):
    closed, _ = add_vpc(cloud, {ZONE: None}, name="twin")
    add_vpc(cloud, {ZONE: "internet"}, name="twin")
    both = list(cloud.REGIONS)
    for fields, cause in (
        ({"tags": {"aws:x": ""}}, "aws:x"),
        ({"regions": ["af-south-1"]}, "'af-south-1' is not enabled"),
        (
            {"vpc_ids": {"us-east-9": "vpc-1"}},
            "no region 'us-east-9'. This account has: us-east-1, us-west-2",
        ),
        ({"vpc_ids": {OTHER_REGION: "vpc-1"}, "regions": both}, "us-west-2 has no VPC vpc-1"),
        ({"vpc_ids": {OTHER_REGION: "vpc-1"}, "default_vpcs": False}, "no VPC for us-east-1"),
        ({"vpc_name": "ml"}, "no VPC named 'ml'"),
        ({"vpc_name": "twin"}, "more than one VPC named 'twin'"),
        ({"vpc_ids": {REGION: closed}}, "no subnet with a route to an internet gateway"),
        ({"public_ips": False}, "no subnet with a default route to a NAT"),
        ({"iam_instance_profile": "trainer"}, "no instance profile 'trainer'"),
        ({"os_images": {"nvidia": {"name": "gpu", "user": "admin"}}}, "'gpu'.*`os_images.nvidia`"),
    ):
        with pytest.raises(Fatal, match=cause):
            make_backend(cloud, **fields).check()


def test_without_regions_it_uses_the_enabled_ones_that_have_a_network(cloud):
    listings = make_backend(cloud, regions=None).survey(ROWS).listings
    assert {it.offer.region for it in listings} == set(cloud.REGIONS)

    add_vpc(cloud, {OTHER_ZONE: "internet"}, name="ml")
    backend = make_backend(cloud, regions=None, vpc_name="ml")
    assert backend.check() == cloud.account_id
    found = backend.survey(ROWS)
    assert ({it.zones for it in found.listings}, found.unseen) == ({(OTHER_ZONE,)}, {})


def test_default_credentials_are_the_servers_own_once_it_has_some(cloud, monkeypatch):
    backend = make_backend(cloud, creds={"type": "default"})
    with monkeypatch.context() as bare:
        for name in ("ACCESS_KEY_ID", "CONTAINER_CREDENTIALS_RELATIVE_URI", "CONTAINER_CREDENTIALS_FULL_URI"):
            bare.delenv(f"AWS_{name}", raising=False)
        with pytest.raises(NotAllowed, match="no AWS credentials of its own"):
            backend.check()
    assert backend.check() == cloud.account_id
