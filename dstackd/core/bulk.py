"""Writes rows with statements that are built once. The ORM takes longer to build each than to run it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from functools import cache
from typing import Any, NamedTuple

from django.db import DEFAULT_DB_ALIAS, connection, connections
from django.db.models import Field, Model

from dstackd.core.statements import Statement


class _Write(NamedTuple):
    statement: Statement
    fields: Sequence["Field[Any, Any]"]  # Of its first parameters.

    def bind(self, rows: Sequence[Model], *more: object) -> Callable[[], int]:
        """The result does the write and, for one row, returns how many it matched."""
        own = connections[DEFAULT_DB_ALIAS]
        values: list[Any] = [
            [*(field.get_db_prep_save(getattr(row, field.attname), own) for field in self.fields), *more]
            for row in rows
        ]

        def write() -> int:
            with own.cursor() as cursor:
                if len(values) == 1:
                    cursor.execute(self.statement, values[0])
                else:
                    cursor.executemany(self.statement, values)
                return int(cursor.rowcount)

        return write


def prepare_insert(rows: Sequence[Model]) -> Callable[[], object]:
    """Do now all but the writing, which is most of the work and would else be under SQLite's one lock."""
    return _insert(type(rows[0])).bind(rows)


def insert_rows(rows: Sequence[Model]) -> None:
    """They are of one model. Unlike `bulk_create`, it reads back no id that the database has chosen."""
    prepare_insert(rows)()
    for row in rows:
        row._state.adding, row._state.db = False, DEFAULT_DB_ALIAS


def update_rows(changed_fields: Mapping[Any, Set[str]]) -> None:
    """Write each row's changed fields, and no others: one query for all that have changed the same."""
    alike: defaultdict[tuple[type[Model], frozenset[str]], list[Model]] = defaultdict(list)
    for row, names in changed_fields.items():
        alike[type(row), frozenset(names)].append(row)
    for (model, changed), rows in alike.items():
        _update(model, changed, "").bind(rows)()


def update_version(row: Model, names: Set[str], *, version: int) -> bool:
    """Write these fields if the stored row has that version, and say whether it had."""
    return _update(type(row), frozenset(names), " AND version = %s").bind([row], version)() == 1


@cache
def _insert(model: type[Model]) -> _Write:
    fields = [field for field in model._meta.concrete_fields if field is not model._meta.auto_field]
    columns, marks = ", ".join(_quoted(field.column) for field in fields), ", ".join(["%s"] * len(fields))
    return _as_write(f"INSERT INTO {_quoted(model._meta.db_table)} ({columns}) VALUES ({marks})", fields)


@cache
def _update(model: type[Model], names: frozenset[str], condition: str) -> _Write:
    key = model._meta.pk
    fields = [field for field in model._meta.concrete_fields if {field.name, field.attname} & names]
    assert all(model._meta.get_field(name) in fields for name in names)
    settings = ", ".join(f"{_quoted(field.column)} = %s" for field in fields)
    sql = f"UPDATE {_quoted(model._meta.db_table)} SET {settings} WHERE {_quoted(key.column)} = %s{condition}"
    return _as_write(sql, [*fields, key])


def _as_write(sql: str, fields: Sequence["Field[Any, Any]"]) -> _Write:
    return _Write(Statement(sql, range(sql.count("%s"))), fields)


def _quoted(name: str | None) -> str:
    return connection.ops.quote_name(str(name))
