"""Saves a loop from building the same values out of the same rows in each of its passes."""

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

Row = TypeVar("Row", bound=Hashable)
Value = TypeVar("Value")


class Recall(Generic[Row, Value]):
    """A row is its own key, so nothing can go stale. Only each subject's latest rows are kept."""

    def __init__(self, build: Callable[[Row], Value]) -> None:
        self._build = build
        self._latest: dict[Hashable, dict[Row, Value]] = {}

    def values(self, subject: Hashable, rows: Iterable[Row]) -> list[Value]:
        known = self._latest.get(subject, {})
        fresh = self._latest[subject] = {row: known.get(row) or self._build(row) for row in rows}
        return list(fresh.values())
