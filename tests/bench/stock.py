"""Replaces a server's surveyed offers with made-up ones: so many types, in each of so many regions."""

import random
import sys
from datetime import timedelta

from django.utils import timezone

from backends.models import Stock
from backends.offers import Gpu, Hardware, Listing, Offer
from backends.packing import pack


def listings(types, regions):
    prices = random.Random(1)
    for number in range(types):
        gpus = (Gpu("nvidia", "H100", 81920),) * (number % 5)
        hardware = Hardware(2 + number % 190, (8 + number) * 1024, 0, gpus, "x86")
        for region in (f"region-{each}" for each in range(regions)):
            for spot in (False, True):
                offer = Offer(
                    "aws", region, f"type-{number}", hardware, round(prices.uniform(0.1, 99), 4), spot
                )
                yield Listing(offer, tuple(region + letter for letter in "abc"), (100, 16384))


packed = pack(listings(*map(int, sys.argv[1:])))
Stock.objects.update(
    packed_listings=packed.data, digest=packed.digest, due_at=timezone.now() + timedelta(days=1)
)
