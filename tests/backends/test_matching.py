import pytest

from backends.matching import OfferFilter, hardware_mismatch, offer_mismatch
from backends.offers import Offer
from backends.resources import ResourcesSpec
from tests.support.estate import hardware

HARDWARE = {
    "the defaults fit": ({}, None),
    "a name in another case fits": ({"gpu": "h100,a100:80GB:2"}, None),
    "a larger disk fits": ({"disk": "100GB"}, None),
    "too few GPUs": ({"gpu": 4}, "has 2 GPUs, not 4"),
    "too many GPUs": ({"gpu": 0}, "has 2 GPUs, not 0"),
    "another vendor": ({"gpu": "amd"}, "has nvidia GPUs, not amd"),
    "another model": ({"gpu": "A100,L4"}, "has H100 GPUs, not A100 or L4"),
    "GPU memory": ({"gpu": "100GB.."}, "has GPUs of 80 GB, not 100.."),
    "total GPU memory": ({"gpu": {"total_memory": "200GB.."}}, "has 160 GB of GPU memory in all, not 200.."),
    "compute capability": (
        {"gpu": {"compute_capability": "10.0"}},
        "has GPUs below the `compute_capability`",
    ),
    "architecture": ({"cpu": "arm"}, "has no arm CPU"),
    "CPUs": ({"cpu": "32.."}, "has 16 CPUs, not 32.."),
    "memory": ({"memory": "..64GB"}, "has 128 GB of memory, not ..64"),
    "disk": ({"disk": "1TB.."}, "has 500 GB of free disk, not 1024.."),
}
OFFERS = {
    "nothing asked": ({}, None),
    "a region in another case": ({"regions": ["EU-West-1"], "spot": False, "max_price": 2}, None),
    "backend": ({"backends": ["gcp"]}, "is ruled out by `backends`"),
    "region": ({"regions": ["us-east-1"]}, "is ruled out by `regions`"),
    "zone": ({"availability_zones": ["a"]}, "is ruled out by `availability_zones`"),
    "type": ({"instance_types": ["small"]}, "is ruled out by `instance_types`"),
    "reservation": ({"reservation": "r-1"}, "is not in the `reservation`"),
    "spot": ({"spot": True}, "is ruled out by `spot_policy`"),
    "price": ({"max_price": 1.99}, "costs more than `max_price`"),
}


@pytest.mark.parametrize(("resources", "why"), HARDWARE.values(), ids=HARDWARE)
def test_hardware_is_ruled_out_by_name(resources, why):
    assert hardware_mismatch(ResourcesSpec.model_validate(resources), hardware(gpus=2)) == why


@pytest.mark.parametrize(("wanted", "why"), OFFERS.values(), ids=OFFERS)
def test_an_offer_is_ruled_out_by_name(wanted, why):
    offer = Offer("aws", "eu-west-1", "large", hardware(), price=2)
    assert offer_mismatch(OfferFilter.model_validate(wanted), offer) == why
