"""The arguments of `dstackd simulate`. Every command loads this, so it imports nothing of the server."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

POLICY_NAMES = ("backfill", "strict", "greedy", "ladder")

T = TypeVar("T", int, float)


def _between(kind: type[T], least: float, most: float) -> Callable[[str], T]:
    def parse(text: str) -> T:
        try:
            if least <= (number := kind(text)) <= most:
                return number
        except ValueError:
            pass
        what = "whole number" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {what} from {least} to {most}")

    return parse


def _named(parse_value: Callable[[str], T]) -> Callable[[str], tuple[str, T]]:
    def parse(text: str) -> tuple[str, T]:
        name, _, value = text.rpartition("=")
        if not name:
            raise argparse.ArgumentTypeError(f"{text!r} is not PROJECT=NUMBER or PROJECT/USER=NUMBER")
        return name, parse_value(value)

    return parse


# Each with its parser, default and help.
RECIPE_OPTIONS: dict[str, tuple[Callable[[str], float], Any, str]] = {
    "seed": (_between(int, 0, 2**32), 1, "the same seed gives the same output"),
    "hosts": (_between(int, 1, 1000), 32, "in the cluster"),
    "gpus": (_between(int, 1, 16), 8, "of each host"),
    "price": (_between(float, 0, 1000), 2, "dollars for a GPU-hour"),
    "load": (_between(float, 0.01, 10), 1.1, "GPU-hours submitted, over those that there are"),
    "projects": (_between(int, 1, 100), 4, "named p1, p2 and so on"),
    "skew": (_between(float, 0.01, 100), 1.25, "p1 submits this many times as much as each other project"),
    "users": (_between(int, 1, 100), 1, "in each project, named p1/u1 and so on"),
    "preemptible": (_between(float, 0, 1), 0, "the share of the jobs"),
}


def add_simulate_command(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "simulate", help="replay a workload through the scheduler, and compare policies"
    )
    add = parser.add_argument
    add("--policy", action="extend", nargs="+", choices=POLICY_NAMES, help="default: backfill")
    add("--history", action="store_true", help="replay this server's finished jobs on its present hosts")
    add("--days", type=_between(float, 0.01, 366), default=14, help="of submissions; default: %(default)s")
    each: dict[str, Any] = {"action": "append", "default": [], "metavar": "NAME=N"}
    add("--weight", type=_named(_between(float, 0.001, 10**6)), help="of PROJECT or PROJECT/USER", **each)
    add("--quota", type=_named(_between(int, 0, 10**6)), help="GPUs for PROJECT or PROJECT/USER", **each)
    add("--borrow", action="store_true", help="preemptible jobs may use other projects' idle quota")
    add("--plot", type=Path, metavar="FILE", help="also draw the figures, as SVG")
    generated = parser.add_argument_group("a generated workload")
    for name, (parse, default, text) in RECIPE_OPTIONS.items():
        generated.add_argument(f"--{name}", type=parse, metavar="N", help=f"{text}; default: {default}")
    return parser
