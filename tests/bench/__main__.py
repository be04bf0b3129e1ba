"""`make bench`: measures real servers against the project's targets. Name suites to run only those."""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.bench import (
    attach,
    clouds,
    console,
    local_fleet,
    parameter_sweeps,
    queue,
    scale,
    services,
    ssh_hosts,
)
from tests.bench.peer.comparison import peer
from tests.bench.peer.scenarios import Sizes

SUITES = {
    "production": local_fleet.production,
    "embedded": local_fleet.embedded,
    "ssh": ssh_hosts.ssh,
    "scale": scale.tenth,
    "queue": queue.queue,
    "attach": attach.attach,
    "attach-embedded": attach.attach_embedded,
    "clouds": clouds.clouds,
    "backends": clouds.backends,
    "services": services.services,
    "console": console.console,
    "parameter-sweep": parameter_sweeps.production,
    "parameter-sweep-embedded": parameter_sweeps.embedded,
    "peer": peer,
    "scale-full": scale.full,
}
ONLY_BY_NAME = {"scale-full"}  # It takes about an hour.


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    Sizes.add_options(parser.add_argument_group("peer"))
    parser.add_argument("--minutes", type=int, default=30, help="for which scale-full watches memory (30)")
    options = parser.parse_args()
    suites = SUITES | {
        "peer": partial(peer, sizes=Sizes.chosen_in(options)),
        "scale-full": partial(scale.full, minutes=options.minutes),
    }
    names = options.suites or [name for name in SUITES if name not in ONLY_BY_NAME]
    if unknown := set(names) - set(SUITES):
        parser.error(f"no suite is named {unknown.pop()}")
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.2f}")
    missed = False
    for name in names:
        print(f"\n{name}")
        with tempfile.TemporaryDirectory(prefix="dstackd-bench-") as folder:
            for figure in suites[name](Path(folder)):
                print(figure, flush=True)
                missed |= not figure.is_met
    return int(missed)


sys.exit(main())
