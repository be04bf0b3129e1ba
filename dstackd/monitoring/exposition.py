"""Prometheus's text format, version 0.0.4. A job's many samples share one text of their labels."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from dstackd.core.tallies import SUM, Counter, Histogram
from dstackd.monitoring.totals import Series

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class Metric(NamedTuple):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    description: str


def label(**values: object) -> str:
    return ",".join(f'{name}="{str(value).translate(_ESCAPES)}"' for name, value in values.items())


class Page:
    def __init__(self) -> None:
        self._lines: dict[Metric, list[str]] = {}

    def add(self, metric: Metric, labels: str, value: float, *, suffix: str = "") -> None:
        self._lines.setdefault(metric, []).append(f"{metric.name}{suffix}{{{labels}}} {value}\n")

    def add_counter(self, counter: Counter, series: Series) -> None:
        metric = Metric(counter.name, "counter", counter.description)
        for values, parts in series.items():
            self.add(metric, _zip(counter.label_names, values), parts[SUM])

    def add_histogram(self, histogram: Histogram, series: Series) -> None:
        metric = Metric(histogram.name, "histogram", histogram.description)
        for values, parts in series.items():
            labels = _zip(histogram.label_names, values)
            buckets = [(float(bound), count) for bound, count in parts.items() if bound != SUM]
            for bound in map(float, histogram.bounds):
                within = sum(count for top, count in buckets if top <= bound)
                self.add(metric, f'{labels},le="{bound}"', within, suffix="_bucket")
            total = sum(count for _, count in buckets)
            self.add(metric, f'{labels},le="+Inf"', total, suffix="_bucket")
            self.add(metric, labels, total, suffix="_count")
            self.add(metric, labels, parts.get(SUM, 0), suffix="_sum")

    def text(self) -> str:
        return "".join(
            f"# HELP {name} {description}\n# TYPE {name} {kind}\n{''.join(lines)}"
            for (name, kind, description), lines in self._lines.items()
        )


def _zip(names: Iterable[str], values: Iterable[str]) -> str:
    return label(**dict(zip(names, values, strict=True)))
