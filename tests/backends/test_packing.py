from dataclasses import replace

from backends.offers import Availability, Gpu, Hardware, Listing, Offer
from backends.packing import pack, unpack
from backends.resources import CpuArch, GpuVendor
from backends.types import BackendType

H100S = Hardware(96, 2**20, 0, (Gpu(GpuVendor.NVIDIA, "H100", 81920, (9, 0)),) * 8, CpuArch.X86)
BIG = Listing(
    Offer(BackendType.GCP, "us-east1", "a3", H100S, 88.25, spot=True, disk_kinds=("fast", "slow")),
    zones=("us-east1-b", "us-east1-c"),
    disk_range_gb=(20, 32_000),
    availability=Availability.NO_QUOTA,
    needs_reservation=True,
    details={"accelerator": {"count": 8}},
    disk_price=0.0002,
)
PLAIN = Listing(
    Offer(BackendType.GCP, "us-west1", "e2", Hardware(2, 8192, 10240), 0.067, False, "us-west1-a")
)
ELSEWHERE = replace(BIG, offer=replace(BIG.offer, region="us-west1", hardware=replace(H100S)))


def test_listings_come_back_as_they_were_and_share_their_hardware():
    plain, big, elsewhere = unpack(pack([BIG, PLAIN, ELSEWHERE]).data)

    assert [plain, big, elsewhere] == [PLAIN, BIG, ELSEWHERE]
    assert big.offer.hardware is elsewhere.offer.hardware
    assert big.availability is Availability.NO_QUOTA


def test_the_digest_follows_the_content_and_not_its_order():
    digest = pack([BIG, PLAIN, ELSEWHERE]).digest

    assert pack([ELSEWHERE, BIG, PLAIN]).digest == digest
    assert pack([replace(BIG, availability=Availability.AVAILABLE), PLAIN, ELSEWHERE]).digest != digest
