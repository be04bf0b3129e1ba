import pytest
import yaml
from pydantic import ValidationError

from backends.errors import NotAllowed
from backends.runpod.config import RunpodConfig
from tests.backends.runpod.support import launched
from tests.backends.support import make_backend

CREDS = {"creds": {"api_key": "rpa_s3cret"}}


def test_an_entry_is_read_as_people_write_it():
    text = '{regions: [eu-ro-1, NO, " nl", Community], creds: {api_key: "rpa_s3cret\\r\\n"}}'
    config = RunpodConfig.model_validate(yaml.safe_load(text))
    assert (config.regions, config.creds.api_key) == (["EU-RO-1", "NO", "NL", "COMMUNITY"], "rpa_s3cret")
    assert "s3cret" not in repr(config)


def test_a_bad_entry_names_the_cause_and_not_the_key():
    for fields, cause in [
        ({"regions": []}, "`regions` is empty"),
        ({"regions": ["Europe"]}, "'EUROPE' is not the name of a Runpod region"),
        ({"regions": ["NL"]}, "community_cloud: true"),
        ({"creds": {"api_key": "Bearer rpa_s3cret"}}, "Copy it again"),
        ({"creds": {"type": "default"}}, "api_key"),
        ({"spot": True}, "spot"),
    ]:
        with pytest.raises(ValidationError, match=cause) as raised:
            RunpodConfig.model_validate(CREDS | fields)
        assert "s3cret" not in str(raised.value)


def test_a_key_that_lacks_scopes_is_refused_at_once_with_all_of_them(cloud, backend):
    launched(backend)
    cloud.denied = {"pods:write", "clusters:read", "secrets:write"}
    with pytest.raises(NotAllowed, match="lacks pods:write, clusters:read, secrets:write"):
        backend.check()
    assert [it.subject for it in backend.diagnose() if not it.is_ok] == ["permissions"]
    for scope in ("account:read", "catalog:read"):
        cloud.denied = {scope}
        with pytest.raises(NotAllowed, match=scope):
            backend.check()
    assert len(cloud.machines()) == 1


def test_an_empty_account_can_be_saved_and_fails_the_diagnosis(cloud):
    backend = make_backend(cloud, regions=None)
    for balance, denied, is_ok, words in [
        (1234.5, set(), True, "$1,234.50"),
        (None, set(), True, "billed afterwards"),
        (-0.2, set(), False, "Add credit"),
        (0, {"billing:read"}, True, "billing:read"),
    ]:
        cloud.balance, cloud.denied = balance, denied
        assert backend.check()
        *others, last = backend.diagnose()
        assert all(finding.is_ok for finding in others)
        assert (last.subject, last.is_ok, words in last.message) == ("balance", is_ok, True)
