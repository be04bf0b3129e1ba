"""`make chaos`: works a whole server under faults, and checks the outcome against the hosts and the cloud."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import django

from tests.chaos.sabotage import SABOTAGES
from tests.support.deployments import Deployment
from tests.support.machines import in_namespace
from tests.support.services import Postgres


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--runs", "--tasks", type=int, default=500, help="with a fault for every ten at least"
    )
    parser.add_argument("--hosts", type=int, default=6)
    parser.add_argument("--only", action="append", default=[], metavar="WORDS", help="of the faults to use")
    parser.add_argument("--sabotage", action="append", choices=SABOTAGES, default=[], help="switch it off")
    options = parser.parse_args()
    if not in_namespace():
        parser.error("its hosts need namespaces of their own. Run `make chaos` as root.")
    if options.runs < 1 or options.hosts < 2:
        parser.error("it needs a run and two hosts at least.")
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    from tests.chaos.trial import run_trial  # The stand-in clouds' support loads models.

    Deployment.FORKS = True
    folder, began = Path(tempfile.mkdtemp(prefix="dstackd-chaos-")), time.monotonic()

    def tell(line):
        print(f"{time.strftime('%H:%M:%S')} {line}", flush=True)

    tell(f"The server's logs are in {folder}")
    with Postgres() as postgres:
        result = run_trial(folder, postgres, **vars(options), tell=tell)
    _report(result, f"Seed {options.seed}, {(time.monotonic() - began) / 60:.1f} min")
    if result.violations:
        print(f"The server's logs and a dump of its database are in {folder}")
        return 1
    shutil.rmtree(folder)
    return 0


def _report(result, title):
    print(f"\n{title}: {result.runs.total()} runs, {result.faults.total()} faults")
    for counts in (result.runs, result.faults, result.effects):
        print(*(f"{count:7} {kind}" for kind, count in counts.most_common()), "", sep="\n")
    pauses = f"{median(result.pauses):.1f} s (median), {max(result.pauses):.1f} s at most"
    print(f"After {len(result.pauses)} storms, work resumed in {pauses}")
    print(*result.violations, f"{len(result.violations)} violations", sep="\n")


sys.exit(main())
