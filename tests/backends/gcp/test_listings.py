import pytest

from backends.errors import Fatal
from backends.offers import Availability
from tests.backends.gcp.support import FAR_REGION, REGION, SECOND_ZONE, ZONE
from tests.backends.support import make_backend, rows


def row(name, zone=ZONE, *, price=1, gpus="0,,", spot=False, vendor="", flags=""):
    return f"{name},{zone},{price},4,16,{gpus},{spot},,{vendor},{flags},x86,{{}}"


def survey(backend, *lines):
    return backend.survey(rows(*lines))


def test_zones_share_a_listing_only_if_all_else_is_the_same(backend):
    t4 = {"name": "n1-standard-4", "gpus": "1,T4,16"}
    others = [
        {"gpus": "2,T4,16"},
        {"gpus": "1,V100,16"},
        {"spot": True},
        {"price": 2},
        {"zone": f"{FAR_REGION}-a"},
    ]
    found = survey(backend, row(**t4, zone=SECOND_ZONE), *(row(**t4 | it) for it in [{}, {}, *others]))
    assert [it.zones for it in found.listings] == [(ZONE, SECOND_ZONE), *[(ZONE,)] * 4, (f"{FAR_REGION}-a",)]


def test_what_cannot_be_launched_is_hidden(cloud, backend):
    found = survey(
        backend,
        row("v5litepod-1", gpus="1,v5litepod-1,16", vendor="google"),
        row("g4-standard-48", flags="gcp-g4-preview"),
        row("n1-standard-4", gpus="1,K80,12"),
        row("e2-medium", f"{REGION}-z"),
        row("e2-medium", f"{cloud.OTHER_REGION}-a"),
        row("g4-standard-48", flags="gcp-g4"),
        row("a4-highgpu-8g", flags="gcp-a4 gcp-dws-calendar-mode"),
    )
    listed = [(it.offer.instance_type, it.needs_reservation) for it in found.listings]
    assert listed == [("g4-standard-48", False), ("a4-highgpu-8g", True)]


L4 = {"name": "g2-standard-24", "gpus": "2,L4,24"}
QUOTAS = {
    "enough": (L4, {"NVIDIA_L4_GPUS": 2, "GPUS_ALL_REGIONS": -1, "CPUS": 0}, True),
    "too few": (L4, {"NVIDIA_L4_GPUS": 1, "PREEMPTIBLE_NVIDIA_L4_GPUS": 8}, False),
    "none in the project": (L4, {"NVIDIA_L4_GPUS": 2, "GPUS_ALL_REGIONS": 0}, False),
    "spot has its own": (L4 | {"spot": True}, {"NVIDIA_L4_GPUS": 0, "PREEMPTIBLE_NVIDIA_L4_GPUS": 2}, True),
    "spot falls back": (L4 | {"spot": True}, {"NVIDIA_L4_GPUS": 2, "PREEMPTIBLE_NVIDIA_L4_GPUS": 0}, True),
    "the large A100": ({"name": "a2-ultragpu-1g", "gpus": "1,A100,80"}, {"NVIDIA_A100_80GB_GPUS": 0}, False),
    "not listed": ({"name": "a3-highgpu-8g", "gpus": "8,H100,80"}, {}, True),
    "a series' CPUs": ({"name": "n2-standard-4"}, {"N2_CPUS": 2, "CPUS": 100}, False),
}


@pytest.mark.parametrize(("machine", "quotas", "is_available"), QUOTAS.values(), ids=QUOTAS)
def test_quotas_decide_availability(cloud, backend, machine, quotas, is_available):
    cloud.quotas = quotas
    (listing,) = survey(backend, row(**machine)).listings
    assert listing.availability is (Availability.AVAILABLE if is_available else Availability.NO_QUOTA)


def test_a_region_without_a_network_is_left_out_and_told_if_it_was_asked_for(cloud):
    cloud.add_subnet("lab", FAR_REGION, "only")
    for regions, unseen in ((None, set()), ([REGION, FAR_REGION], {REGION})):
        found = survey(make_backend(cloud, vpc_name="lab", regions=regions), *cloud.catalogue())
        assert ({it.offer.region for it in found.listings}, set(found.unseen)) == ({FAR_REGION}, unseen)
    with pytest.raises(Fatal, match="no VPC typo"):
        make_backend(cloud, vpc_name="typo", regions=None).check()
