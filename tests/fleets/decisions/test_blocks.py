from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.resources import ResourcesSpec
from fleets.decisions.blocks import Layout, decide_total_blocks
from fleets.decisions.hardware import as_advertised
from tests.support.estate import H100, hardware

RACK_HOST = Layout(hardware(cpus=64, memory_gb=512, gpus=8), 8)
CASES = {
    "the defaults take one block": ({}, range(8), (0,)),
    "GPUs decide": ({"gpu": 4}, range(8), (0, 1, 2, 3)),
    "memory decides": ({"memory": "100GB.."}, range(8), (0, 1)),
    "free blocks need not be adjacent": ({"gpu": 2}, [1, 6], (1, 6)),
    "too few are free": ({"gpu": 4}, [0, 1, 2], None),
    "no number of blocks is in the range": ({"cpu": "9..15"}, range(8), None),
}


@pytest.mark.parametrize(("resources", "free", "expected"), CASES.values(), ids=CASES)
def test_a_job_takes_the_fewest_blocks_that_meet_its_needs(resources, free, expected):
    assert RACK_HOST.fewest_blocks(ResourcesSpec.model_validate(resources), list(free)) == expected


def test_with_more_blocks_than_gpus_only_those_who_ask_get_one():
    layout = Layout(hardware(gpus=1), 4)

    def gpus_for(resources):
        return layout.gpu_positions(layout.fewest_blocks(ResourcesSpec.model_validate(resources), range(4)))

    assert (gpus_for({}), gpus_for({"gpu": 1})) == ([], [0])


@given(cpus=st.integers(1, 64), gpus=st.integers(0, 8), total=st.integers(1, 32))
def test_each_gpu_is_in_exactly_one_block_and_each_block_has_a_cpu(cpus, gpus, total):
    layout = Layout(hardware(cpus=cpus, gpus=gpus), total)

    assert [gpu for block in range(total) for gpu in layout.gpu_positions([block])] == list(range(gpus))
    for block in range(total):
        assert layout.share([block]).cpus >= 1
        assert layout.cpu_positions([block])
        assert set(layout.cpu_positions([block])) <= set(range(cpus))


def test_auto_is_a_block_for_each_gpu_or_else_each_cpu():
    assert decide_total_blocks(hardware(cpus=16, gpus=4), None) == 4
    assert decide_total_blocks(hardware(cpus=16), None) == 16
    assert decide_total_blocks(hardware(cpus=16, gpus=4), 2) == 2


@pytest.mark.parametrize(
    ("reported_mib", "label_gb"),
    [(15360, 16), (23028, 24), (46068, 48), (40960, 40), (81559, 80), (95830, 94), (143771, 141), (0, 0)],
)
def test_a_gpu_counts_as_having_the_memory_on_its_label(reported_mib, label_gb):
    reported = replace(hardware(), gpus=(replace(H100, memory_mib=reported_mib),))
    assert as_advertised(reported).gpus[0].memory_mib == label_gb * 1024
