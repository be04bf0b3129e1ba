"""The figures of several policies as one SVG picture that needs no other file."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from math import ceil, floor, log10

from dstackd.simulation.figures import TIMELINE_STEPS, Figures
from dstackd.simulation.report import describe
from dstackd.simulation.workload import Workload

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")  # Distinct also to the colour-blind.
WIDTH, HEIGHT = 380, 190  # Of a chart, without its title and labels.
CORNERS = ((60, 100), (530, 100), (60, 370), (530, 370))
GRID_STEPS = 5

Series = Sequence[Mapping[str, float]]  # For each policy, its values by label.


def as_svg(workload: Workload, by_policy: Mapping[str, Figures]) -> str:
    results = by_policy.values()
    waits = [{f"{it.gpus} GPU": it.p95 for it in figures.waits} for figures in results]
    shares = [{it.project: 100 * it.got for it in figures.shares} for figures in results]
    charts = {
        f"{workload.unit}s allocated over time, %": _lines([figures.timeline for figures in results]),
        "Wait by job size, 95th percentile, hours": _bars(waits),
        f"Each project's part of the allocated {workload.unit}-hours, %": _bars(shares),
        "Cost of what no job held, $": _bars([{"": figures.idle_cost} for figures in results]),
    }
    parts = ['<rect width="100%" height="100%" fill="white"/>', _text(60, 25, describe(workload))]
    for number, (name, colour) in enumerate(zip(by_policy, COLOURS, strict=False)):
        x = 60 + 100 * number
        parts += [f'<rect x="{x}" y="40" width="12" height="12" fill="{colour}"/>', _text(x + 18, 50, name)]
    for (title, marks), (x, y) in zip(charts.items(), CORNERS, strict=True):
        parts += [f'<g transform="translate({x} {y})">', _text(0, -15, title), *marks, "</g>"]
    size = 'viewBox="0 0 950 600" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def _lines(series: Sequence[Sequence[float]]) -> Iterator[str]:
    yield from _grid(100)
    for values, colour in zip(series, COLOURS, strict=False):
        points = " ".join(
            f"{WIDTH * (step + 0.5) / TIMELINE_STEPS:.1f},{HEIGHT * (1 - value):.1f}"
            for step, value in enumerate(values)
        )
        yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>'


def _bars(series: Series) -> Iterator[str]:
    labels = list(dict.fromkeys(label for values in series for label in values))
    top = _round_top(max((value for values in series for value in values.values()), default=0))
    yield from _grid(top)
    for place, label in enumerate(labels):
        slot = WIDTH / len(labels)
        width = slot * 0.8 / len(series)
        yield _text(slot * (place + 0.5), HEIGHT + 18, label, anchor="middle")
        for number, (values, colour) in enumerate(zip(series, COLOURS, strict=False)):
            x, height = slot * (place + 0.1) + width * number, HEIGHT * values.get(label, 0) / top
            box = f'x="{x:.1f}" y="{HEIGHT - height:.1f}" width="{width:.1f}" height="{height:.1f}"'
            yield f'<rect {box} fill="{colour}"/>'


def _round_top(highest: float) -> float:
    """So that the grid's labels have one significant digit, or two."""
    step = max(highest, 0.05) / GRID_STEPS
    unit = 10.0 ** floor(log10(step))
    return ceil(step / unit) * unit * GRID_STEPS


def _grid(top: float) -> Iterator[str]:
    for step in range(GRID_STEPS + 1):
        y = HEIGHT * (1 - step / GRID_STEPS)
        yield f'<path d="M0 {y:.1f}H{WIDTH}" stroke="#ddd"/>'
        yield _text(-6, y + 4, f"{top * step / GRID_STEPS:g}", anchor="end")


def _text(x: float, y: float, words: str, *, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'
