"""A whole database as a stream of plain values, which SQLite and PostgreSQL can both give and take."""

from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.core.management.color import no_style
from django.db import transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import BinaryField, Field, JSONField, Model, TextField
from django.db.models.functions import Cast
from django.utils.duration import duration_iso_string

from dstackd.operations.schema import Migration, applied_migrations, create_tables, tables_after

Row = list[str | float | None]

_ROWS_AT_ONCE = 250
_BINARY_ROWS_AT_ONCE = 16
_BYTES_AT_ONCE = 4 * 2**20


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[str]
    rows: Iterator[Row]


@dataclass(frozen=True)
class Snapshot:
    """It can be read once, each table's rows before the next table."""

    migrations: list[Migration]
    tables: Iterator[Table]


@contextmanager
def take_snapshot(database: BaseDatabaseWrapper) -> Iterator[Snapshot]:
    """Of one moment. It holds up no writer."""
    with _at_one_moment(database):
        migrations = applied_migrations(database)
        models = sorted(tables_after(migrations).items())
        yield Snapshot(migrations, (_read_table(database, model) for _, model in models))


def load_snapshot(database: BaseDatabaseWrapper, snapshot: Snapshot) -> int:
    """Fill a database that has no tables, and return the number of rows.

    PostgreSQL gets all or nothing. SQLite cannot migrate inside a transaction, so give it a draft.
    """
    if database.vendor == "sqlite":
        create_tables(database, snapshot.migrations)
    models = tables_after(snapshot.migrations)
    with transaction.atomic(database.alias), database.cursor() as cursor:
        if database.vendor == "postgresql":
            create_tables(database, snapshot.migrations)
            cursor.execute("SET CONSTRAINTS ALL DEFERRED")
        count = sum(_write_table(database, models[table.name], table) for table in snapshot.tables)
        for statement in database.ops.sequence_reset_sql(no_style(), list(models.values())):
            cursor.execute(statement)
        if database.vendor == "postgresql":
            cursor.execute("ANALYZE")  # Or the first queries are planned for empty tables.
    return count


@contextmanager
def _at_one_moment(database: BaseDatabaseWrapper) -> Iterator[None]:
    names = ", ".join(map(database.ops.quote_name, database.introspection.table_names()))
    if database.vendor == "sqlite":
        database.transaction_mode = "DEFERRED"  # type: ignore[attr-defined]  # The usual one locks writers out.
    with transaction.atomic(database.alias), database.cursor() as cursor:
        if database.vendor == "postgresql":
            cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            cursor.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
            # A table that a migration rewrote meanwhile would seem empty.
            cursor.execute(f"LOCK TABLE {names} IN ACCESS SHARE MODE")
        yield


def _read_table(database: BaseDatabaseWrapper, model: type[Model]) -> Table:
    fields = model._meta.local_concrete_fields
    # JSON goes as text, where its null is not SQL's.
    values = [Cast(it.name, TextField()) if isinstance(it, JSONField) else it.attname for it in fields]
    is_binary = any(isinstance(it, BinaryField) for it in fields)
    rows = model._base_manager.using(database.alias).order_by().values_list(*values)
    stream = rows.iterator(_BINARY_ROWS_AT_ONCE if is_binary else _ROWS_AT_ONCE)
    columns = [str(it.column) for it in fields]
    return Table(model._meta.db_table, columns, (list(map(_plain, row)) for row in stream))


def _plain(value: object) -> str | float | None:
    """In a form that its field's `to_python` reads."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes | memoryview):
        return b64encode(value).decode()
    return duration_iso_string(value) if isinstance(value, timedelta) else str(value)


def _write_table(database: BaseDatabaseWrapper, model: type[Model], table: Table) -> int:
    """In SQL, since the ORM would set the columns that have `auto_now`."""
    by_column = {field.column: field for field in model._meta.local_concrete_fields}
    readers = [_reader(database, by_column[column]) for column in table.columns]
    quote = database.ops.quote_name
    insert = f"INSERT INTO {quote(table.name)} ({', '.join(map(quote, table.columns))}) VALUES "
    marks = f"({', '.join(['%s'] * len(readers))})"
    most = min(_ROWS_AT_ONCE, (database.features.max_query_params or 2**16) // len(readers))
    count = 0
    with database.cursor() as cursor:
        for batch in _batches(table.rows, most):
            values = [read(value) for row in batch for read, value in zip(readers, row, strict=True)]
            cursor.execute(insert + ", ".join([marks] * len(batch)), values)
            count += len(batch)
    return count


def _reader(database: BaseDatabaseWrapper, field: "Field[Any, Any]") -> Callable[[Any], Any]:
    if isinstance(field, JSONField):
        return lambda text: text
    return lambda value: None if value is None else field.get_db_prep_save(field.to_python(value), database)


def _batches(rows: Iterable[Row], most: int) -> Iterator[list[Row]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += sum(len(value) for value in row if isinstance(value, str))
        if len(batch) == most or size > _BYTES_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
