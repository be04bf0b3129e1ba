"""`make chaos`: runs tasks on SSH hosts under faults, and checks the outcome against the hosts themselves."""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.chaos.trial import run_trial
from tests.support.machines import in_namespace
from tests.support.services import Postgres


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tasks", type=int, default=500)
    parser.add_argument("--hosts", type=int, default=6)
    options = parser.parse_args()
    if not in_namespace():
        parser.error("its hosts need namespaces of their own. Run `make chaos` as root.")
    folder = Path(tempfile.mkdtemp(prefix="dstackd-chaos-"))
    with Postgres() as postgres:
        result = run_trial(folder, postgres, **vars(options), tell=lambda line: print(line, flush=True))
    kinds = Counter(fault.rstrip("-0123456789") for fault in result.faults)
    print(f"\nSeed {options.seed}: {options.tasks} tasks, {len(result.faults)} faults")
    print(*(f"{count:5} {kind}" for kind, count in kinds.most_common()), sep="\n")
    print(*result.violations, f"{len(result.violations)} violations", sep="\n")
    if result.violations:
        print(f"The server's logs are in {folder}")
        return 1
    shutil.rmtree(folder)
    return 0


sys.exit(main())
