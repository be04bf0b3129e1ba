import pytest

from backends.configs import InvalidConfig, parse_config
from backends.errors import Fatal, NotAllowed
from tests.backends.support import make_backend

ENTRY = {"type": "vastai", "creds": {"type": "api_key", "api_key": "s3cret"}}


def test_an_entry_is_taken_as_people_write_it():
    config = parse_config({"type": "VastAI", "creds": {"api_key": " s3cret\r\n"}, "regions": [" US-Texas"]})

    assert (config.creds.api_key, config.regions) == ("s3cret", ["us-texas"])
    assert "s3cret" not in repr(config)
    assert parse_config(ENTRY | {"regions": [], "community_cloud": False}).regions is None


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"regions": ["Texas"]}, "`us-texas`"),
        ({"creds": {"api_key": "s3cret\nHost: x"}}, "Copy it again"),
        ({"creds": {"type": "default"}}, "api_key"),
        ({"tags": {"a": "b"}}, "tags"),
    ],
)
def test_a_bad_entry_names_its_flaw(fields, cause):
    with pytest.raises(InvalidConfig, match=cause) as refused:
        parse_config(ENTRY | fields)
    assert "s3cret" not in str(refused.value)


def test_each_missing_permission_is_named_and_nothing_is_rented(cloud, backend):
    for permission in sorted(cloud.permissions):
        cloud.permissions.remove(permission)
        with pytest.raises(NotAllowed, match=f"`{permission}`"):
            backend.check()
        assert any(permission in it.message for it in backend.diagnose() if not it.is_ok)
        cloud.permissions.add(permission)
    assert (backend.check(), cloud.vms) == ("4711", [])


def test_a_country_without_machines_is_named_however_many_the_others_have(cloud, backend):
    for _ in range(30):
        cloud.market.add()
    cloud.market.add(geolocation="Norway, NO")
    regions = ["us-texas", "no-norway"]
    assert make_backend(cloud, cloud.config | {"regions": regions}).check()
    with pytest.raises(Fatal, match=r"country of xx-atlantis\. "):
        make_backend(cloud, cloud.config | {"regions": [*regions, "xx-atlantis"]}).check()


def test_an_account_without_credit_or_quota_can_be_saved_and_the_check_says_so(cloud, backend):
    cloud.credit = cloud.market.rows_left = 0
    assert backend.check()
    assert [it.subject for it in backend.diagnose() if not it.is_ok] == ["balance", "regions"]
