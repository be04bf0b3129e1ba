"""`dstackd simulate`. Only `--history` loads Django."""

from argparse import Namespace
from datetime import UTC, datetime, timedelta

import django

from dstackd.command.given_files import naming_file
from dstackd.command.simulate_options import RECIPE_OPTIONS
from dstackd.core.errors import Refused
from dstackd.simulation.figures import measure
from dstackd.simulation.generator import Recipe, generate
from dstackd.simulation.plot import as_svg
from dstackd.simulation.policies import POLICIES, with_allowances
from dstackd.simulation.replay import replay
from dstackd.simulation.report import as_text
from dstackd.simulation.workload import Workload


def simulate(arguments: Namespace) -> int:
    if arguments.plot and arguments.plot.suffix.lower() != ".svg":
        raise Refused(f"The plot is an SVG picture, so its name must end in .svg, unlike {arguments.plot}.")
    workload = with_allowances(
        _read_workload(arguments), dict(arguments.weight), dict(arguments.quota), may_borrow=arguments.borrow
    )
    names = dict.fromkeys(arguments.policy or ["backfill"])
    by_policy = {name: measure(workload, replay(workload, POLICIES[name])) for name in names}
    print(as_text(workload, by_policy))
    if arguments.plot:
        with naming_file(arguments.plot):
            arguments.plot.write_text(as_svg(workload, by_policy), encoding="utf-8")
    return 0


def _read_workload(arguments: Namespace) -> Workload:
    given = {name: value for name in RECIPE_OPTIONS if (value := getattr(arguments, name)) is not None}
    if not arguments.history:
        defaults = {name: default for name, (_, default, _) in RECIPE_OPTIONS.items()}
        return generate(Recipe(days=arguments.days, **defaults | given))
    if given:
        raise Refused(f"--{next(iter(given))} is for a generated workload, so it cannot go with --history.")
    django.setup()
    from dstackd.command import storage
    from dstackd.simulation.history import load_history

    with storage.explained_failures():
        storage.require_used_database()
        storage.require_migrated()
        return load_history(timedelta(days=arguments.days), now=datetime.now(UTC))
