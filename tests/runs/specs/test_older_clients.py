from copy import deepcopy

import pytest

from runs.specs.older_clients import patch_run_spec
from tests.runs.specs.samples import SAMPLES, normalise

SERVICE = normalise(SAMPLES["service-groups.new.dstack.yml"])


@pytest.mark.parametrize("version", [None, (0, 22, 5), (1, 0)])
def test_current_clients_get_the_spec_itself(version):
    assert patch_run_spec(SERVICE, version) is SERVICE


def test_the_argument_is_left_alone():
    spec = deepcopy(SERVICE)
    assert patch_run_spec(spec, (0, 20, 7)) != SERVICE
    assert spec == SERVICE


def test_a_client_gets_only_the_patches_that_it_needs():
    patched = patch_run_spec(SERVICE, (0, 20, 14))
    service = patched["configuration"]
    assert [group["count"]["max"] for group in service["replicas"]] == [1, 4, 2]
    assert (service["groups"], service["gateway"], service["https"]) == (None, "research/edge", "auto")
    assert patched["profile"] == SERVICE["profile"]
