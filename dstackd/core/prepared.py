"""Queries that are built once. For a row or none, the ORM takes longer to build one than to run it."""

from collections.abc import Callable
from copy import copy
from datetime import datetime
from functools import lru_cache, wraps
from inspect import signature
from typing import Any, ParamSpec, TypeVar, get_origin
from uuid import UUID

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import DateTimeField, Expression, Field, QuerySet, TextField, UUIDField

P = ParamSpec("P")
Row = TypeVar("Row")

_FIELDS: dict[type, "Field[Any, Any]"] = {str: TextField(), UUID: UUIDField(), datetime: DateTimeField()}


def prepared(build: Callable[P, QuerySet[Any, Row]]) -> Callable[P, list[Row]]:
    """Call `build` once, with blanks for its arguments. Each call then fills those in, and returns the rows.

    So `build` may only compare columns with its arguments, which are texts, ids or times and never None.
    Whatever else it reads, such as the clock or a setting, would stay as it was the first time.
    A frozen set gets no blank: the query is built for each, so it should be one that comes again.
    """
    parameters = signature(build, eval_str=True)
    types = {name: it.annotation for name, it in parameters.parameters.items()}
    blanks = {
        name: _Blank(name, _FIELDS[it]) for name, it in types.items() if get_origin(it) is not frozenset
    }

    @lru_cache(maxsize=256)
    def template(vendor: str, /, **sets: frozenset[Any]) -> _Template:
        return _Template(build(**blanks, **sets))  # type: ignore[arg-type, call-arg]

    @wraps(build)
    def rows(*arguments: P.args, **keywords: P.kwargs) -> list[Row]:
        values = parameters.bind(*arguments, **keywords).arguments
        sets = {name: value for name, value in values.items() if name not in blanks}
        return template(connections[DEFAULT_DB_ALIAS].vendor, **sets).run(values)

    return rows


class _Blank(Expression):
    def __init__(self, name: str, field: "Field[Any, Any]") -> None:
        super().__init__(output_field=field)
        self.name = name

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, list[Any]]:
        return "%s", [self]


class _Template:
    def __init__(self, rows: QuerySet[Any, Any]) -> None:
        self._rows = rows
        self._compiler = rows.query.get_compiler(DEFAULT_DB_ALIAS)
        self._sql, self._parameters = self._compiler.as_sql()
        if any(isinstance(parameter, datetime) for parameter in self._parameters):
            raise TypeError(f"A prepared query must take its times as arguments: {self._sql}")

    def run(self, values: dict[str, Any]) -> list[Any]:
        """On copies, since threads share the template. The ORM makes the rows as it always does."""
        connection = connections[DEFAULT_DB_ALIAS]
        filled = tuple(
            it.output_field.get_db_prep_value(values[it.name], connection) if isinstance(it, _Blank) else it
            for it in self._parameters
        )
        compiler: Any = copy(self._compiler)
        compiler.connection, compiler.as_sql = connection, lambda: (self._sql, filled)
        rows: Any = self._rows.all()
        rows.query.get_compiler = lambda *_, **__: compiler
        return list(rows)
