from collections.abc import Iterable
from typing import Self


class Statement(str):
    """SQL that comes again and again, so that PostgreSQL may keep its plan (`core/kept_plans.py`)."""

    __slots__ = ("blanks",)
    blanks: tuple[int, ...]

    def __new__(cls, sql: str, blanks: Iterable[int]) -> Self:
        """`blanks` are the positions of the parameters that vary. The others become part of the plan."""
        statement = super().__new__(cls, sql)
        statement.blanks = tuple(blanks)
        return statement

    # Two that read alike may differ in their fixed parameters.
    __eq__ = object.__eq__
    __ne__ = object.__ne__
    __hash__ = object.__hash__
