"""The figures of several policies as tables of text."""

from collections.abc import Mapping, Sequence

from dstackd.simulation.figures import Figures
from dstackd.simulation.workload import Workload


def describe(workload: Workload) -> str:
    hours = (workload.measured_until - workload.measured_from).total_seconds() / 3600
    return (
        f"Jobs: {len(workload.submissions)}. Hosts: {len(workload.hosts)}. "
        f"{workload.unit[0].upper()}{workload.unit[1:]}s: {workload.units}. Hours measured: {hours:.1f}."
    )


def as_text(workload: Workload, by_policy: Mapping[str, Figures]) -> str:
    results = by_policy.items()
    summary = _table(
        ("policy", "allocated", "starved", "widest gap", "preemptions", "never started"),
        [
            (
                name,
                f"{it.utilization:.1%}",
                it.starved,
                f"{it.widest_gap:.1%}",
                it.preemptions,
                it.never_started,
            )
            for name, it in results
        ],
    )
    waits = _table(
        ("wait in hours", "GPUs", "jobs", "median", "95th", "longest", "starved"),
        [
            (name, it.gpus, it.jobs, f"{it.median:.1f}", f"{it.p95:.1f}", f"{it.longest:.1f}", it.starved)
            for name, figures in results
            for it in figures.waits
        ],
    )
    shares = _table(
        ("shares", "project", "got", "by weight", "gap"),
        [
            (name, it.project, f"{it.got:.1%}", f"{it.due:.1%}", f"{it.gap:+.1%}")
            for name, figures in results
            for it in figures.shares
        ],
    )
    cost = _table(
        ("cost", "all hosts", "of that idle", f"for an allocated {workload.unit}-hour"),
        [(name, f"${it.cost:,.0f}", f"${it.idle_cost:,.0f}", f"${it.unit_cost:.2f}") for name, it in results],
    )
    return "\n\n".join((describe(workload), summary, waits, shares, cost))


def _table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [[str(cell) for cell in row] for row in (heading, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines)
