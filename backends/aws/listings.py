"""Which rows of the catalogue an account can launch."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

from backends.aws.api import Api
from backends.aws.failures import Unusable
from backends.aws.images import find_image, source_for
from backends.aws.instance_types import offered_zones
from backends.aws.network import find_network
from backends.aws.quotas import known_quotas, quota_code
from backends.aws.regions import used_regions
from backends.offers import Availability, Hardware, Listing, Offer, PriceRow
from backends.protocol import Survey
from backends.side_by_side import ask_each
from backends.types import BackendType

LARGEST_BOOT_DISK_GB = 16_384


def survey(api: Api, rows: Iterable[PriceRow]) -> Survey:
    by_region = defaultdict(list)
    for row in rows:
        if not row.flags:
            by_region[row.location].append(row)
    answers = ask_each(used_regions(api), lambda region: _list_region(api, region, by_region.get(region, [])))
    answers.require_any()
    return Survey(
        [listing for listings in answers.results.values() for listing in listings],
        # Nobody asked for a default region, so it is no fault that it has no network.
        {
            region: str(error)
            for region, error in answers.errors.items()
            if region in api.config.named_regions or not isinstance(error, Unusable)
        },
    )


def _list_region(api: Api, region: str, rows: Sequence[PriceRow]) -> list[Listing]:
    reachable = find_network(api, region).subnets.keys()
    zones = {name: tuple(sorted(reachable & found)) for name, found in offered_zones(api, region).items()}
    rows = [row for row in rows if zones.get(row.instance_type)]
    kinds = {(row.instance_type, row.spot) for row in rows}
    codes = {(name, spot): code for name, spot in kinds if (code := quota_code(name, spot=spot))}
    quotas = known_quotas(api, region, set(codes.values()))
    most_cpus = {kind: quotas[code] for kind, code in codes.items() if code in quotas}

    @cache
    def disk_range_gb(hardware: Hardware) -> tuple[int, int] | None:
        source = source_for(api.config, hardware)
        image = find_image(api, region, source) if source else None
        return (image.root_gb, LARGEST_BOOT_DISK_GB) if image else None

    listings = []
    for row in rows:
        if disks := disk_range_gb(row.hardware):
            cpus = row.hardware.cpus
            has_quota = cpus <= most_cpus.get((row.instance_type, row.spot), cpus)
            listings.append(
                Listing(
                    Offer(BackendType.AWS, region, row.instance_type, row.hardware, row.price, row.spot),
                    zones[row.instance_type],
                    None if row.hardware.disk_mib else disks,
                    Availability.AVAILABLE if has_quota else Availability.NO_QUOTA,
                )
            )
    return listings
