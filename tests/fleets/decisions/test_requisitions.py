from dataclasses import replace
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.matching import OfferFilter
from backends.resources import CpuArch, ResourcesSpec
from fleets.decisions.blocks import Layout, decide_total_blocks
from fleets.decisions.requisitions import Requisition, Terms
from fleets.specs.fleet import FleetSpec
from tests.support.estate import hardware


def terms(**fields):
    return Terms.of(FleetSpec.model_validate({"configuration": {"nodes": 1, **fields}, "profile": {}}))


IDLE = {
    "a fleet's own": (None, False, None, timedelta(days=3)),
    "launched for a run": (None, True, None, timedelta(minutes=5)),
    "the fleet's holds for a run's instance": ("1h", True, None, timedelta(hours=1)),
    "the shorter": ("1h", True, 10, timedelta(seconds=10)),
    "at once": (0, False, None, timedelta()),
    "off": ("off", True, None, None),
    "a run cannot switch off the fleet's": ("1h", True, -1, timedelta(hours=1)),
}


@pytest.mark.parametrize(("fleets", "is_for_a_run", "runs", "expected"), IDLE.values(), ids=IDLE.keys())
def test_how_long_an_instance_may_be_idle(fleets, is_for_a_run, runs, expected):
    requisition = Requisition(wanted=OfferFilter() if is_for_a_run else None, idle_duration=runs)
    assert terms(idle_duration=fleets).idle_limit(requisition) == expected


@given(
    st.sampled_from([1, 2, 4, "auto"]),
    st.builds(
        hardware,
        cpus=st.sampled_from([4, 16, 48]),
        memory_gb=st.sampled_from([16, 96]),
        gpus=st.sampled_from([0, 4]),
    ),
    st.sampled_from(["1", "2..", "3", "8..12", "64.."]),
    st.sampled_from(["1GB..", "8GB..", "20GB..30GB", "96GB"]),
)
def test_an_offer_fits_exactly_if_the_job_would_get_blocks_on_its_instance(blocks, machine, cpu, memory):
    fleet, wanted = terms(blocks=blocks), ResourcesSpec.model_validate({"cpu": cpu, "memory": memory})
    layout = Layout(machine, decide_total_blocks(machine, fleet.blocks))
    wish = fleet.wish(Requisition(wanted=OfferFilter(), resources=wanted))
    assert (wish.why_not(machine) is None) == bool(layout.fewest_blocks(wanted, layout.all_blocks))


def test_a_machine_that_does_not_split_evenly_is_no_offer():
    assert "3 equal `blocks`" in terms(blocks=3).wish(Requisition()).why_not(hardware(cpus=48, gpus=4))


def test_an_arm_machine_is_launched_only_when_asked_for():
    arm = replace(hardware(), arch=CpuArch.ARM)
    fleets = [terms(), terms(resources={"cpu": "arm"}), terms(instance_types=["m7g.large"])]
    assert [fleet.wish(Requisition()).why_not(arm) for fleet in fleets] == ["has an ARM CPU", None, None]
