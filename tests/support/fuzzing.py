"""How many inputs are generated: a few seeded ones, or with `DSTACKD_TEST_FUZZ=N` N times as many."""

import os

from hypothesis import HealthCheck, settings

DEPTH = int(os.environ.get("DSTACKD_TEST_FUZZ", 0))


def fuzzed(examples, **more):
    return settings(
        max_examples=examples * (DEPTH or 1),
        derandomize=not DEPTH,
        suppress_health_check=list(HealthCheck),  # Some are timed.
        **more,
    )
