"""Queries that are built once. For a few rows, the ORM takes longer to build one than to run it."""

import json
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime
from functools import cache, wraps
from inspect import signature
from operator import itemgetter
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import (
    DateTimeField,
    Expression,
    Field,
    JSONField,
    QuerySet,
    TextField,
    UUIDField,
    query,
)
from django.db.models.expressions import Col
from django.db.models.utils import create_namedtuple_class
from django.db.transaction import TransactionManagementError
from pydantic_core import from_json

from dstackd.core.statements import Statement

P = ParamSpec("P")
Row = TypeVar("Row")

_FIELDS: dict[type, "Field[Any, Any]"] = {str: TextField(), UUID: UUIDField(), datetime: DateTimeField()}
_ARRAY = "%s::uuid[]"


def prepared(build: Callable[P, QuerySet[Any, Row]]) -> Callable[P, list[Row]]:
    """Call `build` once, with blanks for its arguments. Each call then fills those in, and returns the rows.

    So `build` may only compare columns with its arguments: texts, ids, times or a `Collection[UUID]`, and
    never None. Whatever else it reads, such as the clock or a setting, would stay as it was the first time.
    """
    parameters = signature(build, eval_str=True).parameters
    blanks = {
        name: _Ids(name) if it.annotation == Collection[UUID] else _Blank(name, _FIELDS[it.annotation])
        for name, it in parameters.items()
    }

    @cache
    def template(vendor: str) -> _Template:
        return _Template(build(**blanks))  # type: ignore[arg-type, call-arg]

    @wraps(build)
    def rows(*arguments: P.args, **keywords: P.kwargs) -> list[Row]:
        connection = connections[DEFAULT_DB_ALIAS]
        return template(connection.vendor).run(connection, dict(zip(blanks, arguments), **keywords))  # noqa: B905

    return rows


class _Blank(Expression):
    def __init__(self, name: str, field: "Field[Any, Any]") -> None:
        super().__init__(output_field=field)
        self.name = name

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, list[Any]]:
        return "%s", [self]

    def fill(self, value: Any, connection: BaseDatabaseWrapper) -> object:
        return self.output_field.get_db_prep_value(value, connection)


class _Ids(_Blank):
    """One parameter, however many they are."""

    def __init__(self, name: str) -> None:
        super().__init__(name, _FIELDS[UUID])

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, list[Any]]:
        return "SELECT value FROM json_each(%s)" if connection.vendor == "sqlite" else _ARRAY, [self]

    def fill(self, value: Collection[UUID], connection: BaseDatabaseWrapper) -> str:
        ids = [it.hex for it in value]
        return json.dumps(ids) if connection.vendor == "sqlite" else "{" + ",".join(ids) + "}"


class _Template:
    """Threads share it, so nothing of it changes."""

    def __init__(self, rows: QuerySet[Any, Any]) -> None:
        compiler: Any = rows.query.get_compiler(DEFAULT_DB_ALIAS)
        sql, self._parameters = compiler.as_sql()
        if any(isinstance(parameter, datetime) for parameter in self._parameters):
            raise TypeError(f"A prepared query must take its times as arguments: {sql}")
        blanks = [position for position, it in enumerate(self._parameters) if isinstance(it, _Blank)]
        self._statement = Statement(sql.replace(f" IN ({_ARRAY})", f" = ANY({_ARRAY})"), blanks)
        columns = compiler.get_converters([column for column, *_ in compiler.select])
        self._converters = [
            (position, column, converter)
            for position, (converters, column) in columns.items()
            for converter in ([_read_json] if _holds_json(column) else converters)
        ]
        self._locks = rows.query.select_for_update
        self._shape = _shaper(rows, compiler)

    def run(self, connection: BaseDatabaseWrapper, values: dict[str, Any]) -> list[Any]:
        if self._locks and not connection.in_atomic_block:
            raise TransactionManagementError("A lock outside of a transaction holds nothing.")
        filled: list[Any] = [
            it.fill(values[it.name], connection) if isinstance(it, _Blank) else it for it in self._parameters
        ]
        with connection.cursor() as cursor:
            cursor.execute(self._statement, filled)
            rows: Iterable[Any] = cursor.fetchall()
        if self._converters:
            rows = [self._convert(list(row), connection) for row in rows]
        return list(map(self._shape, rows))

    def _convert(self, row: list[Any], connection: BaseDatabaseWrapper) -> list[Any]:
        for position, column, converter in self._converters:
            row[position] = converter(row[position], column, connection)
        return row


def _holds_json(column: Expression) -> bool:
    return isinstance(column, Col) and isinstance(column.target, JSONField)


def _read_json(text: str | None, *_: object) -> Any:
    try:
        return None if text is None else from_json(text)  # Twice as fast as the standard library.
    except ValueError:  # It takes no lone surrogate, and only so much nesting.
        return json.loads(text or "")


def _shaper(rows: Any, compiler: Any) -> Callable[[Sequence[Any]], Any]:
    """What makes of a row's values the same as iterating `rows` would."""
    match rows._iterable_class:
        case query.FlatValuesListIterable:
            return itemgetter(0)
        case query.ValuesListIterable:
            return tuple
        case query.NamedValuesListIterable:
            return create_namedtuple_class(*rows._fields)._make
        case query.ModelIterable if not compiler.annotation_col_map:
            return _model_shaper(rows.model, compiler)
    raise TypeError("A prepared query gives a `values_list`, or models without annotations.")


def _model_shaper(model: Any, compiler: Any) -> Callable[[Sequence[Any]], Any]:
    names = [compiler.select[position][0].target.attname for position in compiler.klass_info["select_fields"]]
    find_populators = query.get_related_populators  # type: ignore[attr-defined]  # The stubs lack it.
    related = find_populators(compiler.klass_info, compiler.select, DEFAULT_DB_ALIAS)

    def shape(values: Sequence[Any]) -> Any:
        row = model.from_db(DEFAULT_DB_ALIAS, names, values[: len(names)])
        for populator in related:
            populator.populate(values, row)
        return row

    return shape
